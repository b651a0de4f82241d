"""Probes of a classifier: does it read photographs, and do its classes describe image quality?

If a class is "blurred" or "night", a repair would remove the label.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from gdalab.auto.domain import BatchNormDomain, get_trained_batch_norms
from gdalab.auto.filters import apply_gaussian_blur
from gdalab.data.samples import SAMPLES, load_sample
from gdalab.models.classifier import Classifier
from gdalab.models.preprocess import resize_image

MIN_BACKBONE_PARAMETERS = 900_000  # the smallest pretrained backbones have about a million
MAX_POOLED_DISTANCE = 2  # of the samples from BatchNorm's statistics, relative to the boundary
CROP_FRACTION = 0.75
PROBE_MEAN, PROBE_STD = 0.5, 0.2  # every probed image gets this brightness and contrast
MIN_FEATURE_COSINE = 0.5  # between a sample and its crop
MAX_QUALITY_RESPONSE = 1.8  # a degradation's logit shift, relative to the spread between scenes
QUALITY_ANTONYMS = {
    "blurry": "sharp",
    "noisy, grainy": "clean",
    "dark": "bright",
    "nighttime": "daytime",
    "foggy": "clear",
    "faded, low contrast": "vivid",
    "pixelated low quality": "high quality",
    "zoomed out": "close-up",
}
QUALITY_COSINE_THRESHOLD = 0.35


def infer_photographs(classifier: Classifier, probe_backbone: bool) -> bool:
    """Whether the classes are objects in everyday photographs, as far as the model reveals it.

    Args:
        classifier: The classifier.
        probe_backbone: Also accept a new head on a backbone that learned from photographs.
    """
    if classifier.encoder.is_photographic:
        return not has_quality_names(classifier)
    parameter_count = sum(parameter.numel() for parameter in classifier.encoder.parameters())
    if not probe_backbone or parameter_count < MIN_BACKBONE_PARAMETERS:
        return False
    samples = torch.cat([load_sample(name) for name in SAMPLES]).to(classifier.runtime.device)
    if get_trained_batch_norms(classifier.encoder):
        distance = BatchNormDomain(classifier, pool_images=True).compute_distance(samples)
        if distance.mean() > MAX_POOLED_DISTANCE:  # it was fine-tuned on other images
            return False
    return recognizes_scenes(classifier, samples) and not responds_to_quality(classifier, samples)


def recognizes_scenes(classifier: Classifier, samples: Tensor) -> bool:
    """Whether the features match each photograph with a gray, mirrored crop of it.

    A backbone that learned from photographs does that under any head. Other networks rely on
    brightness, color and layout, which the crops don't share.
    """
    height, width = samples.shape[2:]
    gray = samples.mean(1, keepdim=True).expand_as(samples)
    mirrored = gray.flip(3)
    crops = mirrored[:, :, : int(CROP_FRACTION * height), : int(CROP_FRACTION * width)]
    crops = resize_image(crops, height, width)
    directions = []
    for x in (samples, crops):
        std, mean = torch.std_mean(x, dim=(1, 2, 3), keepdim=True)
        standardized = PROBE_MEAN + PROBE_STD * (x - mean) / std
        features = classifier.encoder(standardized.clamp(0, 1))
        directions.append(F.normalize(features - features.mean(0)))
    cosines = (directions[0] * directions[1]).sum(1)
    return bool(cosines.mean() > MIN_FEATURE_COSINE)


def responds_to_quality(classifier: Classifier, samples: Tensor) -> bool:
    """Whether a degradation moves the logits much further than another scene does."""

    def compute_centered_logits(x: Tensor) -> Tensor:
        logits = classifier.compute_logits(x.clamp(0, 1))
        return logits - logits.mean(1, keepdim=True)

    noise = torch.randn(samples.shape, generator=torch.Generator().manual_seed(0))
    degraded_samples = {
        "blur": apply_gaussian_blur(samples, 3),
        "noise": samples + 0.3 * noise.to(samples.device),
        "darkness": 0.25 * samples,
        "haze": 0.6 + 0.3 * samples,
    }
    clean_logits = compute_centered_logits(samples)
    scene_spread = clean_logits.var(0, correction=0).sum().sqrt()
    for x in degraded_samples.values():
        shift = (compute_centered_logits(x) - clean_logits).mean(0).norm()
        if shift > MAX_QUALITY_RESPONSE * scene_spread:
            return True
    return False


def has_quality_names(classifier: Classifier) -> bool:
    """Whether a zero-shot class differs from the others as "blurry" differs from "sharp"."""
    text = classifier.text
    if text is None or classifier.is_imagenet:
        return False

    def embed_names(names: list[str]) -> Tensor:
        return text(text.tokenize_classes(names))

    low_quality = embed_names([f"{word} picture" for word in QUALITY_ANTONYMS])
    high_quality = embed_names([f"{word} picture" for word in QUALITY_ANTONYMS.values()])
    quality_directions = F.normalize(low_quality - high_quality)
    class_embeddings = embed_names(classifier.classes)
    class_directions = F.normalize(class_embeddings - class_embeddings.mean(0))
    cosines = class_directions @ quality_directions.T
    return bool(cosines.abs().max() > QUALITY_COSINE_THRESHOLD)


def is_rotation_invariant(classifier: Classifier, x: Tensor, predictions: Tensor) -> Tensor:
    """Return a mask [B] of the predictions that hold for two of the rotations by 90°, 180°, 270°.

    A label such as "blurred" is invariant to rotation, and a label such as "7" is not.
    """
    match_count = torch.zeros_like(predictions)
    for quarter_turns in (1, 2, 3):
        rotated = resize_image(x.rot90(quarter_turns, (2, 3)), *x.shape[2:])
        match_count += classifier.compute_logits(rotated).argmax(1) == predictions
    return match_count >= 2
