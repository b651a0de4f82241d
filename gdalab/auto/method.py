"""`auto`: detect a shift, restore the image, classify the results, and fuse the predictions."""

import functools
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

import torch
from torch import Tensor

from gdalab.auto.domain import (
    BatchNormDomain,
    CleanImages,
    Domain,
    get_trained_batch_norms,
    load_domain,
)
from gdalab.auto.filters import apply_median_filter, stretch_contrast, zoom_out
from gdalab.auto.probes import infer_photographs, is_rotation_invariant
from gdalab.auto.restoration import can_restore, restore_images
from gdalab.base import Method, Output, Scope, track_progress
from gdalab.data.catalog import ImageData
from gdalab.data.images import MAX_WORKING_PIXELS, is_thumbnail
from gdalab.denoising import denoise, estimate_noise, is_unsure_or_noisy
from gdalab.models.classifier import Encoder
from gdalab.models.preprocess import limit_area, limit_short_side, resize_image
from gdalab.models.prior_factory import PriorSource, resolve_prior
from gdalab.utils.errors import GdalabWarning
from gdalab.utils.random import image_generators

MAX_CHUNK_SIZE = 20  # images
MIN_NOISE_STD, DEEP_MIN_NOISE_STD = 0.04, 0.12  # where "diffusion" and "deep diffusion" start
CONTRAST_CUTOFF = 0.002  # the fraction of the values that is clipped at each end
ZOOM_SCALE = 176 / 224  # downscaling also shrinks the damage that remains
REPAIR_WEIGHT = 2  # of all repairs of a photograph together, relative to the input
BIAS_PSEUDO_COUNT = 4  # shrinks the bias estimate of a small batch toward 0
UNKNOWN_DOMAIN_WARNING = (
    "auto doesn't know this classifier's domain, so it changes no prediction. Pass unlabeled clean "
    'images: clean="DIR" in Python, or auto:clean=DIR on the command line. If the classes are '
    "objects in everyday photographs, pass photographs=True instead."
)


class Reason(StrEnum):
    """The values of `Output.reasons`. Only `REPAIRED` changes a prediction."""

    UNKNOWN_DOMAIN = "auto doesn't know the classifier's domain; pass undamaged images as clean="
    IN_DOMAIN = "it looks like the classifier's own images"
    WEAK_EVIDENCE = "the model alone shows no strong shift; pass undamaged images as clean="
    NO_REPAIR = "it is shifted, but no repair moves it back"
    QUALITY_CLASS = "its damage may be what the classifier looks for"
    REPAIRED = "it is shifted, and was repaired"


@dataclass(eq=False, repr=False, kw_only=True)
class Auto(Method):
    """Restore the images that look damaged, and average the predictions before and after.

    A prediction changes only if the image is outside the classifier's domain. Unless the domain is
    photographs, a repair must also move it closer.

    The domain comes from `clean` if it is given, else from `photographs`, else from BatchNorm's
    running statistics. With none of these, the method warns and changes nothing. It trains no
    weight. This is gdalab's own method, and has no paper.

    In the output, `left_alone` marks the images that kept their unadapted prediction, and
    `reasons` says why. `stages` holds the repaired images by the names of their repairs, and
    `images` the one that gives the predicted class the highest probability.

    Args:
        classifier: Any classifier.
        seed: Seeds the diffusion noise.
        clean: At least 20 unlabeled images from the classifier's domain: a directory, a batch, a
            list of paths or a data set. Up to 200 are read. Include every class.
        photographs: Whether the classes are objects in everyday photographs. None infers it from
            the classifier.
        prior: The diffusion model, as anything that `load_prior` opens. "auto" chooses by size.
            One from `train_prior(degrade=True)` also replaces the network "restoration".
        contrast: Stretch the contrast of each repaired image.
        median: Add a 3×3 median filter. Photographs get it only if no network repairs them.
        diffusion: Use the prior and the restoration network. False loads neither.
        deblur: Use the restoration network, which also sharpens, for photographs above 64 px.
        zoom: Classify repaired photographs at a smaller scale.
        offset: The fraction of the other shifted images' mean logits to subtract. Above 0, a
            prediction depends on its batch. Try 0.85 for a large batch of balanced classes.

    Example:
        >>> output = gdalab.method("auto", classifier, clean="clean/")(x)
        >>> print(output.left_alone[0], output.reasons[0])
    """

    clean: ImageData | None = None
    photographs: bool | None = None
    prior: PriorSource = "auto"
    contrast: bool = True
    median: bool = True
    diffusion: bool = True
    deblur: bool = True
    zoom: bool = True
    offset: float = 0.0

    images_per_save = MAX_CHUNK_SIZE

    def prepare(self) -> None:
        classifier = self.classifier
        # A backbone can't reveal whether its new head trained on photographs too.
        self.has_unknown_head = False
        if self.photographs is None:
            self.photographs = infer_photographs(classifier, probe_backbone=self.clean is None)
            self.has_unknown_head = self.photographs and not classifier.encoder.is_photographic
        self.denoiser = resolve_prior(self.prior, classifier.runtime) if self.diffusion else None
        self.restorer = self.denoiser if self.deblur and self.photographs else None
        if self.restorer and not can_restore(self.restorer):
            self.restorer = resolve_prior("restoration", classifier.runtime)
        self.clean_images = None
        if self.clean is not None:
            self.clean_images = CleanImages(self.clean, self._get_working_size())
        self.batch_norm_domain: BatchNormDomain | None = None
        if self.clean_images or self.photographs:
            return
        if get_trained_batch_norms(classifier.encoder):
            self.batch_norm_domain = BatchNormDomain(classifier)
        else:
            warnings.warn(UNKNOWN_DOMAIN_WARNING, GdalabWarning, stacklevel=1)

    def adapt(self, x: Tensor) -> Output:
        source_logits = self.classifier.compute_logits(x)
        reduced = self._limit_size(x)
        domain = self._get_domain(reduced)
        if domain is None:
            return _build_output(source_logits, x, [Reason.UNKNOWN_DOMAIN] * len(x))
        has_weak_evidence = self.batch_norm_domain or self.has_unknown_head
        reason = Reason.WEAK_EVIDENCE if has_weak_evidence else Reason.IN_DOMAIN
        source_output = _build_output(source_logits, x, [reason] * len(x))

        # 1. Detect.
        distances = _compute_distances(domain, reduced)
        shifted = distances > 1
        if self.has_unknown_head:  # a head is confident on images like its training set
            shifted &= is_unsure_or_noisy(reduced, source_logits)
        if not shifted.any():
            return source_output
        # 2. Restore.
        chunks = track_progress(_split_batch(reduced[shifted]), x, "repairing")
        repaired_chunks = [self.repair_images(chunk) for chunk in chunks]
        repairs = {
            name: torch.cat([chunk[name] for chunk in repaired_chunks])
            for name in repaired_chunks[0]
        }
        # 3. Classify. Index 0 of the second axis is the input.
        images = torch.stack([reduced[shifted], *repairs.values()], dim=1)
        weights = self.compute_weights(domain, distances[shifted], repairs)
        logits = self.classify_repairs(images, weights, source_logits[shifted])
        # 4. Fuse.
        fused = self.fuse_predictions(images, logits, weights, repairs)
        return _merge_outputs(source_output, shifted, fused)

    def repair_images(self, x: Tensor) -> dict[str, Tensor]:
        """Return each repair of the images `x`, by name."""
        if self.photographs and self.denoiser and is_thumbnail(*x.shape[2:]):
            # A prior that knows whole thumbnails redraws them better than the restoration network.
            stretched = self._stretch(x)
            return {
                "diffusion": self._denoise(stretched, MIN_NOISE_STD, inputs=x),
                "deep diffusion": self._denoise(stretched, DEEP_MIN_NOISE_STD, inputs=x),
            }
        repairs = {}
        if self.restorer:
            repairs["restoration"] = restore_images(x, self.restorer)
        else:  # these assume nothing about the images' content
            if self.contrast:
                repairs["contrast"] = x
            if self.median:
                repairs["median"] = apply_median_filter(x)
        has_own_denoiser = self.prior != "auto" and self.denoiser is not self.restorer
        if self.denoiser and (has_own_denoiser or not self.restorer):
            repairs["diffusion"] = self._denoise(x, MIN_NOISE_STD, inputs=x)
        return {name: self._stretch(images) for name, images in repairs.items()}

    def compute_weights(self, domain: Domain, before: Tensor, repairs: dict[str, Tensor]) -> Tensor:
        """Return the weights [B,1+repairs] of the predictions, from the distances to `domain`."""
        if self.photographs:  # the repairs preserve a photograph's label, so all of them count
            total_weight = 1 if self.has_unknown_head else REPAIR_WEIGHT
            weights = [1] + [total_weight / len(repairs) for _ in repairs]
            return before.new_tensor(weights).expand(len(before), -1)
        after = [_compute_distances(domain, images) for images in repairs.values()]
        distances = torch.stack([before, *after], dim=1)
        is_improved = domain.is_improved(before[:, None], distances)
        is_improved[:, 0] = True  # the input always counts
        return is_improved / distances.clamp_min(1).square()

    def classify_repairs(self, images: Tensor, weights: Tensor, source_logits: Tensor) -> Tensor:
        """Return logits [B,1+repairs,K]. A repair of weight 0 is skipped."""
        logits = source_logits[:, None].repeat(1, images.shape[1], 1)
        for index in range(1, images.shape[1]):
            mask = weights[:, index] > 0
            if mask.any():
                logits[mask, index] = self._classify(images[mask, index])
        return logits

    def fuse_predictions(
        self, images: Tensor, logits: Tensor, weights: Tensor, repairs: dict[str, Tensor]
    ) -> Output:
        """Average the probabilities, and select the repair that best supports the result."""
        voting = weights > 0
        if self.offset:
            logits = logits - self.offset * estimate_batch_bias(logits, voting)
        fused_logits = average_probabilities(logits, weights)
        predictions = fused_logits.argmax(1)
        best_images = _select_best_images(predictions, logits, voting, images)
        reasons = self._get_reasons(voting[:, 1:].any(1), best_images, predictions)
        return _build_output(fused_logits, best_images, reasons, repairs)

    def get_scope(self) -> Scope:
        return "batch" if self.offset else "image"

    def describe(self) -> dict[str, Any]:
        clean = self.clean_images.fingerprint if self.clean_images else None
        prior = self.denoiser.name if self.denoiser else None
        # Increment the revision whenever predictions change.
        return super().describe() | {"clean": clean, "prior": prior, "revision": 9}

    def _get_domain(self, x: Tensor) -> Domain | None:
        if self.clean_images:
            return self.clean_images.get_domain(min(x.shape[2:]))
        if self.photographs:
            return load_domain("thumbnails" if is_thumbnail(*x.shape[2:]) else "photographs")
        return self.batch_norm_domain

    def _get_reasons(self, improved: Tensor, images: Tensor, predictions: Tensor) -> list[Reason]:
        reasons = [Reason.REPAIRED if value else Reason.NO_REPAIR for value in improved.tolist()]
        indices = improved.nonzero()[:, 0]
        # BatchNorm's statistics can't distinguish a shift from a class that describes quality.
        if self.batch_norm_domain and len(indices):
            invariant = is_rotation_invariant(
                self.classifier, images[indices], predictions[indices]
            )
            for index in indices[invariant].tolist():
                reasons[index] = Reason.QUALITY_CLASS
        return reasons

    def _get_working_size(self) -> int:
        """Return the shorter side above which the classifier sees no more detail."""
        preprocess = self.classifier.encoder.preprocess
        if preprocess.size is None:
            return int(MAX_WORKING_PIXELS**0.5)
        return int(preprocess.size / preprocess.crop)

    def _limit_size(self, x: Tensor) -> Tensor:
        if self.classifier.encoder.preprocess.size is None:
            return limit_area(x, MAX_WORKING_PIXELS)
        return limit_short_side(x, self._get_working_size())

    def _stretch(self, x: Tensor) -> Tensor:
        if not self.contrast:
            return x
        return stretch_contrast(x, per_channel=False, cutoff=CONTRAST_CUTOFF)

    def _denoise(self, x: Tensor, min_std: float, inputs: Tensor) -> Tensor:
        """Take one reverse step. `inputs` seeds the noise, so that rounding errors don't."""
        assert self.denoiser is not None
        generators = image_generators(inputs, self.seed, f"noise {min_std}")
        return denoise(self.denoiser, x, estimate_noise(x), generators, min_std)

    def _classify(self, x: Tensor) -> Tensor:
        if not (self.photographs and self.zoom) or self.has_unknown_head:
            return self.classifier.compute_logits(x)
        encoder = self.classifier.encoder
        x = encoder.preprocess.fit(x)
        if self._zoomed_encoder is not None:
            return self.classifier.head(self._zoomed_encoder(x))
        # The network has a fixed input size, so pad the smaller image to it.
        return self.classifier.head(encoder.for_fitted_images()(zoom_out(x, ZOOM_SCALE)))

    @functools.cached_property
    def _zoomed_encoder(self) -> Encoder | None:
        return self.classifier.encoder.with_scale(ZOOM_SCALE)


def _compute_distances(domain: Domain, x: Tensor) -> Tensor:
    return torch.cat([domain.compute_distance(chunk) for chunk in _split_batch(x)])


def average_probabilities(logits: Tensor, weights: Tensor) -> Tensor:
    """Return the log of the weighted mean probability [B,K], from `logits` [B,views,K]."""
    weighted = logits.log_softmax(2) + weights.log()[..., None]
    return weighted.logsumexp(1).log_softmax(1)


def estimate_batch_bias(logits: Tensor, voting: Tensor) -> Tensor:
    """For each view of each image, return the other images' mean logits for the same view."""
    mask = voting[..., None].to(logits.dtype)
    other_sum = (mask * logits).sum(0) - mask * logits
    other_count = mask.sum(0) - mask
    return other_sum / (other_count + BIAS_PSEUDO_COUNT)


def _select_best_images(
    predictions: Tensor, logits: Tensor, voting: Tensor, images: Tensor
) -> Tensor:
    """Of each image's repaired views that vote, return the most confident in its prediction."""
    indices = torch.arange(len(predictions), device=predictions.device)
    confidence = logits.softmax(2)[indices, :, predictions] * voting
    confidence[:, 0] = 0  # exclude the input
    return images[indices, confidence.argmax(1)]


def _split_batch(x: Tensor) -> tuple[Tensor, ...]:
    """Split into chunks of at most MAX_CHUNK_SIZE images, and fewer if they exceed 256 px."""
    chunk_size = MAX_CHUNK_SIZE * 256**2 // x.shape[2:].numel()
    return x.split(max(1, min(MAX_CHUNK_SIZE, chunk_size)))


def _build_output(
    logits: Tensor, x: Tensor, reasons: Sequence[str], stages: dict[str, Tensor] | None = None
) -> Output:
    left_alone = torch.tensor([reason != Reason.REPAIRED for reason in reasons], device=x.device)
    return Output(logits, x, stages or {}, left_alone, [str(reason) for reason in reasons])


def _merge_outputs(source: Output, shifted: Tensor, voted: Output) -> Output:
    """Insert the repaired rows of `voted`, which covers only the `shifted` images, in `source`."""
    shifted_indices = shifted.nonzero()[:, 0]
    reasons = list(source.reasons)
    for index, reason in zip(shifted_indices.tolist(), voted.reasons, strict=True):
        reasons[index] = reason
    repaired = [index for index, reason in enumerate(voted.reasons) if reason == Reason.REPAIRED]
    if not repaired:
        return _build_output(source.logits, source.images, reasons)
    batch_indices = shifted_indices[repaired]

    def insert_images(images: Tensor) -> Tensor:
        full_size = resize_image(images[repaired], *source.images.shape[2:])
        return source.images.index_put((batch_indices,), full_size)

    logits = source.logits.index_put((batch_indices,), voted.logits[repaired])
    stages = {name: insert_images(images) for name, images in voted.stages.items()}
    return _build_output(logits, insert_images(voted.images), reasons, stages)
