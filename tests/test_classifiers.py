"""Named models match their libraries, and loading leaves the original module unchanged."""

import copy
from unittest import mock

import numpy as np
import open_clip
import pytest
import timm
import torch
import torchvision
from conftest import random_images, tiny_network
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from gdalab import GdalabError, grad_cam, load_classifier, load_image, load_sample, to_pil
from gdalab.models.factory import CLASSIFIERS
from gdalab.models.preprocess import Preprocess, limit_area, limit_short_side, resize

CLASS_NAMES = ["cat", "cup of coffee", "<b>{0} $x$, =1"]


def load_test_images():
    return load_sample("cat", None), load_sample("espresso", 32)


def assert_cam_locates_cat(classifier, target):
    cat = load_sample("cat")[..., 56:168]
    palace = load_sample("palace")[..., 56:168]
    x = torch.cat([torch.cat([cat, palace], 3), torch.cat([palace, cat], 3)])
    cat_left, cat_right = grad_cam(classifier, x, target)
    assert cat_left[:, :112].sum() > 0.6 * cat_left.sum()
    assert cat_right[:, 112:].sum() > 0.6 * cat_right.sum()


@pytest.mark.real
@pytest.mark.parametrize("name", ["resnet50", "convnext-t", "swin-t"])
def test_timm_logits_and_grad_cam(name):
    reference = timm.create_model(CLASSIFIERS[name], pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(reference))
    native = load_classifier(name)
    fp32 = native if native.runtime.precision == "fp32" else load_classifier(name, precision="fp32")
    for x in load_test_images():
        expected = reference(transform(to_pil(x))[None]).detach()
        assert (fp32(x) - expected).abs().max() < 0.03
        assert (native(x) - expected).abs().max() < 0.5
    assert_cam_locates_cat(native, 285)


@pytest.mark.real
@pytest.mark.parametrize("name", ["clip-b32", "clip-b16"])
def test_clip_logits_and_grad_cam(name):
    _, architecture, weights = CLASSIFIERS[name].split(":")
    reference, _, transform = open_clip.create_model_and_transforms(architecture, weights)
    tokens = open_clip.get_tokenizer(architecture)(
        [f"a photo of a {text}." for text in CLASS_NAMES]
    )
    classifier = load_classifier(name, CLASS_NAMES, precision="fp32")
    for x in load_test_images():
        with torch.no_grad():
            expected, _ = reference.eval().get_logits(transform(to_pil(x))[None], tokens)
        assert (classifier(x) - expected).abs().max() < 0.05
    assert_cam_locates_cat(classifier, 0)


@given(st.integers(8, 150), st.sampled_from(["bicubic", "bilinear"]))
def test_resizing_matches_pillow(side, kernel):
    pixels = np.random.default_rng(side).integers(256, size=(side, side, 3), dtype=np.uint8)
    expected = load_image(
        Image.fromarray(pixels).resize((48, 48), Image.Resampling[kernel.upper()]), None
    )
    difference = (Preprocess(48, kernel=kernel).fit(load_image(pixels, None)) - expected).abs()
    assert difference.max() < 2.5 / 255 and difference.mean() < 0.2 / 255


@given(st.integers(1, 600), st.integers(1, 600), st.sampled_from(["bicubic", "bilinear"]))
def test_blockwise_resizing_matches_pillow(input_size, output_size, kernel):
    pixels = np.random.default_rng(0).random((3, 9 * input_size), np.float32)
    image = Image.fromarray(pixels).resize((output_size, 3), Image.Resampling[kernel.upper()])
    expected, x = torch.tensor(np.asarray(image)), torch.from_numpy(pixels)
    with mock.patch("gdalab.models.resampling.MAX_MATRIX_ELEMENTS", 0):
        torch.testing.assert_close(resize(x, 3, output_size, kernel), expected)
        torch.testing.assert_close(resize(x.T, output_size, 3, kernel), expected.T)


@pytest.mark.parametrize("shape", [(40, 200_000), (200_000, 40)])
def test_narrow_image_is_cropped_as_pillow_crops_it(shape):
    x, preprocess = random_images(1, *shape), Preprocess(32, crop=0.8)
    assert (preprocess.fit(x) - preprocess.fit_pil_image(to_pil(x))).abs().max() < 2.5 / 255


@given(st.integers(1, 5000))
def test_size_limits_bound_the_area_for_any_aspect_ratio(height):
    x = torch.zeros(1, 1, height, 5000 // height)
    assert limit_area(x, 400).shape[2:].numel() <= 400
    assert limit_short_side(x, 8).shape[2:].numel() <= 16 * 8**2


def test_class_name_is_rejected_only_past_the_context_length(clip):
    max_length = clip.text.tokenizer.context_length
    longest_name = "very " * (max_length - 8) + "dog"  # the template and its markers take 7 tokens
    assert clip.text.tokenize_classes([longest_name]).shape == (1, max_length)
    with pytest.raises(GdalabError, match=f"limit of {max_length} tokens"):
        clip.with_classes(["cat", f"very {longest_name}"])


def test_clip_with_other_classes_shares_its_towers(clip):
    for classes, class_count in ((["cat", "dog"], 2), (None, 1000)):
        other = clip.with_classes(classes)
        assert other.encoder is clip.encoder and other.text is clip.text
        assert other(random_images(1)).shape == (1, class_count)
        assert other.is_imagenet == (classes is None)
    assert clip.classes == list("abcd")


def test_loading_leaves_module_unchanged():
    network, x = tiny_network().train(), random_images(3)
    initial_state = copy.deepcopy(network.state_dict())
    logits = load_classifier(network)(x)
    assert network.training and all(parameter.requires_grad for parameter in network.parameters())
    torch.testing.assert_close(network.state_dict(), initial_state)
    torch.testing.assert_close(logits, network.eval()(x))


def test_torchvision_module_gets_normalized_input():
    network, x = torchvision.models.resnet18().eval(), load_sample("cat", None)
    expected = network(torchvision.models.ResNet18_Weights.DEFAULT.transforms()(to_pil(x))[None])
    torch.testing.assert_close(load_classifier(network)(x), expected, atol=0.01, rtol=0)


def test_class_groups_score_their_mean_probability(classifier):
    x = random_images(3)
    probabilities = classifier(x).softmax(1)
    expected = torch.stack([probabilities[:, [0, 2, 3]].mean(1), probabilities[:, 1]], 1)
    grouped = classifier.with_classes({"three": [0, 2, 3], "one": [1]})
    torch.testing.assert_close(grouped(x).softmax(1), expected / expected.sum(1, keepdim=True))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "f58b37b1021f74e3"),
        ({"size": 32, "crop": 0.8, "mean": 0.5, "std": 0.25}, "39d9c14fc26a3996"),
        ({"transform": torchvision.transforms.ToTensor()}, "6051692cc548b2c3"),
    ],
)
def test_fingerprint_matches_stored_runs(options, expected):
    """The expected values come from release 0.9.0."""
    network = tiny_network()
    for index, parameter in enumerate(network.parameters()):
        parameter.data.fill_(index / 8)
    assert load_classifier(network, **options).compute_fingerprint() == expected


def test_fp16_gradients_do_not_underflow():
    gradients = []
    for precision in ("fp32", "fp16"):
        x = random_images(2).requires_grad_()
        (1e-9 * load_classifier(tiny_network(), precision=precision)(x)[:, 0]).sum().backward()
        gradients.append(x.grad * 1e9)
    assert (gradients[0] - gradients[1]).norm() < 0.02 * gradients[0].norm()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: load_classifier("resnet5O"), "Did you mean resnet50"),
        (lambda: load_classifier("clip-b32", "cat,dog"), "at least two names"),
        (lambda: load_classifier(tiny_network(), ["a", "b"]), "4 outputs"),
        (lambda: load_classifier("resnet18", ["cat", "dog"], pretrained=False), "clip-b32"),
        (lambda: load_classifier(tiny_network())(random_images(1) * 255), "255"),
        (lambda: load_classifier(tiny_network(), device="tpu9"), "device"),
    ],
)
def test_invalid_arguments_raise(call, message):
    with pytest.raises(GdalabError, match=message):
        call()
