"""`auto`'s decisions, repairs and fusion."""

import functools
import json
import warnings

import pytest
import torch
from conftest import random_images, tiny_network
from hypothesis import given
from hypothesis import strategies as st
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

import gdalab
from gdalab.auto.filters import apply_gaussian_blur
from gdalab.auto.method import (
    Auto,
    Reason,
    average_probabilities,
    estimate_batch_bias,
)
from gdalab.cli import main
from gdalab.utils.errors import GdalabWarning


def make_test_images(size):
    """Return a clean, a blurred and a noisy copy of one photograph."""
    clean = gdalab.load_sample("cat", size)
    return torch.cat(
        [clean, apply_gaussian_blur(clean, 3), gdalab.corrupt(clean, "gaussian_noise", 5)]
    )


@pytest.fixture(scope="module")
def photo_prior():
    return gdalab.load_prior("photo")


@pytest.fixture(scope="module")
def cat_dog_clip():
    return gdalab.load_classifier("clip-b32", ["cat", "dog"])


@pytest.fixture
def build_auto(classifier, photo_prior):
    return functools.partial(Auto, classifier, photographs=True, prior=photo_prior)


@pytest.mark.parametrize("size", [32, 224])
def test_only_corrupted_photographs_are_adapted(build_auto, classifier, size):
    x = make_test_images(size)
    output = build_auto()(x)
    source_logits = classifier(x)
    assert output.left_alone.tolist() == [True, False, False]
    assert output.reasons == [Reason.IN_DOMAIN, Reason.REPAIRED, Reason.REPAIRED]
    assert torch.equal(output.logits[0], source_logits[0])
    for images in (output.images, *output.stages.values()):
        assert torch.equal(images[0], x[0])
    assert not torch.allclose(output.logits[2].softmax(0), source_logits[2].softmax(0))


@pytest.mark.parametrize("size", [32, 96])
def test_prediction_is_independent_of_batch(build_auto, size):
    x = make_test_images(size).repeat(8, 1, 1, 1)
    auto = build_auto()
    single_outputs = [auto(image[None]) for image in x[:3]]
    batch_output = auto(x)
    assert auto.get_scope() == "image"
    assert batch_output.reasons == 8 * [output.reasons[0] for output in single_outputs]
    expected = torch.cat([output.logits for output in single_outputs]).repeat(8, 1)
    torch.testing.assert_close(batch_output.logits, expected, atol=0.01, rtol=0)


def test_unrepaired_shift_keeps_source_logits(build_auto, classifier):
    x = make_test_images(96)[1:2]
    output = build_auto(contrast=False, median=False, diffusion=False)(x)
    assert output.reasons == [Reason.NO_REPAIR] and torch.equal(output.logits, classifier(x))


def test_unknown_domain_warns_once_and_keeps_source_logits():
    network, x = tiny_network().eval(), make_test_images(32)  # BatchNorm is untrained
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", GdalabWarning)
        auto = Auto(network)
        outputs = [auto(x), auto(x)]
    assert ["clean=" in str(warning.message) for warning in caught] == [True]
    assert outputs[1].reasons == 3 * [Reason.UNKNOWN_DOMAIN] and outputs[1].left_alone.all()
    assert torch.equal(outputs[1].logits, auto.classifier(x))


@pytest.mark.parametrize(
    "size, settings, expected",
    [
        (96, {}, "restoration"),
        (96, {"prior": "photo"}, "restoration,diffusion"),
        (96, {"prior": "restoration"}, "restoration"),
        (32, {"prior": "photo"}, "diffusion,deep diffusion"),
        (96, {"deblur": False}, "contrast,median,diffusion"),
        (96, {"diffusion": False}, "contrast,median"),
        (96, {"diffusion": False, "median": False}, "contrast"),
        (96, {"diffusion": False, "contrast": False}, "median"),
        (96, {"photographs": False}, "contrast,median,diffusion"),
    ],
)
def test_settings_select_repairs(classifier, size, settings, expected):
    settings = {"photographs": True, "clean": random_images(20)} | settings
    repairs = Auto(classifier, **settings).repair_images(make_test_images(size))
    assert list(repairs) == expected.split(",")


def test_photograph_prediction_matches_plain_reference(classifier):
    x = make_test_images(96)[2:]
    output = Auto(classifier, photographs=True, contrast=False, zoom=False)(x)
    restored = gdalab.restore_images(x)
    expected = (classifier(x).softmax(1) + 2 * classifier(restored).softmax(1)) / 3
    torch.testing.assert_close(output.logits.softmax(1), expected)
    torch.testing.assert_close(output.images, restored)


def test_own_restoration_network_replaces_built_in_one(classifier, tmp_path):
    prior = gdalab.train_prior(random_images(10), tmp_path, steps=1, degrade=True, progress=False)
    x = make_test_images(96)
    repairs = Auto(classifier, photographs=True, contrast=False, prior=prior).repair_images(x)
    assert torch.equal(repairs["restoration"], gdalab.restore_images(x, prior))


def test_without_diffusion_no_prior_is_loaded(classifier):
    auto = Auto(classifier, photographs=True, diffusion=False, prior="./missing")
    assert not auto(make_test_images(32)).left_alone[2]


@given(st.integers(1, 130), st.integers(1, 130), st.booleans(), st.booleans())
def test_any_size_and_constant_images(
    classifier, photo_prior, height, width, is_constant, photographs
):
    x = torch.zeros(1, 3, height, width) if is_constant else random_images(1, height, width)
    settings = {"photographs": True} if photographs else {"clean": random_images(20)}
    output = Auto(classifier, prior=photo_prior, **settings)(x)
    assert output.logits.isfinite().all() and output.images.shape == x.shape


@given(st.integers(2, 50), st.integers(0, 99))
def test_vote_is_weighted_mean_probability(class_count, seed):
    logits = 5 * torch.randn(2, 3, class_count, generator=torch.manual_seed(seed))
    p = logits.softmax(2)
    expected = torch.stack([(p[0, 0] + 3 * p[0, 2]) / 4, p[1].mean(0)])
    weights = torch.tensor([[1.0, 0, 3], [2, 2, 2]])
    torch.testing.assert_close(average_probabilities(logits, weights).exp(), expected)


def test_batch_bias_uses_same_view_of_other_voting_images():
    logits = torch.arange(12.0).view(3, 2, 2)
    voting = torch.tensor([[True, True], [True, False], [True, True]])
    expected = torch.stack([(logits[1, 0] + logits[2, 0]) / 6, logits[2, 1] / 5])
    torch.testing.assert_close(estimate_batch_bias(logits, voting)[0], expected)


def test_offset_changes_scope_and_logits(build_auto):
    x, with_offset = make_test_images(32), build_auto(offset=0.85)
    assert with_offset.get_scope() == "batch"
    assert not torch.allclose(with_offset(x).logits[2], build_auto()(x).logits[2], atol=1e-3)


@pytest.mark.parametrize(
    "name, is_supported", [("resnet18", True), ("vit_tiny_patch16_224", False)]
)
def test_with_scale_requires_variable_input_size(name, is_supported):
    encoder = gdalab.load_classifier(name, pretrained=False, precision="fp32").encoder
    scaled_encoder, x = encoder.with_scale(176 / 224), random_images(1, 176)
    assert (scaled_encoder is not None) == is_supported and encoder.preprocess.size == 224
    if scaled_encoder:
        mean = torch.tensor(IMAGENET_DEFAULT_MEAN).view(3, 1, 1)
        std = torch.tensor(IMAGENET_DEFAULT_STD).view(3, 1, 1)
        torch.testing.assert_close(scaled_encoder(x), encoder.network((x - mean) / std))


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("CUDA"),
        RuntimeError("MPS backend out of memory"),
        RuntimeError("DefaultCPUAllocator: can't allocate memory"),
    ],
)
def test_out_of_memory_error_is_not_treated_as_unsupported_size(error):
    def raise_error(*_):
        raise error

    classifier = gdalab.load_classifier(tiny_network(), size=32)
    classifier.encoder.network.register_forward_pre_hook(raise_error)
    with pytest.raises(RuntimeError, match=str(error)):
        classifier.encoder.with_scale(0.5)
    with pytest.raises(RuntimeError, match=str(error)):
        gdalab.load_classifier(classifier.encoder.network)


def test_1000_outputs_do_not_imply_photographs():
    assert not Auto(tiny_network(1000)).photographs


@pytest.mark.real
def test_imagenet_module_is_detected_from_its_predictions():
    import timm

    assert Auto(timm.create_model("resnet50.tv_in1k", pretrained=True)).photographs


@pytest.mark.real
def test_zero_shot_quality_classes_disable_photograph_repairs(cat_dog_clip):
    assert Auto(cat_dog_clip).photographs
    for names in (["in focus", "out of focus"], ["day", "night"], ["misty road", "clear road"]):
        assert not Auto(cat_dog_clip.with_classes(names)).photographs


@pytest.mark.real
def test_adapt_command_reports_unchanged_files_with_reason(tmp_path, capsys):
    files = [str(tmp_path / name) for name in ("clean.png", "blurred.png")]
    for image, file in zip(make_test_images(224), files, strict=False):
        gdalab.to_pil(image).save(file)
    command = ["adapt", *files, "--out", str(tmp_path), "--no-figures"]
    assert main([*command, "--json"]) == 0
    reports = json.loads(capsys.readouterr().out)
    assert [report["left_alone"] for report in reports] == [True, False]
    assert main(command) == 0
    clean, blurred = capsys.readouterr().out.splitlines()
    assert f"left alone because {Reason.IN_DOMAIN}" in clean and "->" in blurred


@pytest.mark.real
def test_auto_improves_convnext_accuracy_on_glass_blur(shared_data):
    rows = gdalab.evaluate(
        "imagenet_tune", "convnext-t", "auto", "glass_blur", 3, limit=30, progress=False
    )
    source, auto = gdalab.summarize(rows)["accuracy"]
    assert auto >= source + 10


@pytest.mark.real
def test_auto_outperforms_source_and_classical_on_cifar10(shared_data):
    rows = gdalab.evaluate(
        "cifar10", "clip-b32", "classical,auto", "mixed", limit=60, progress=False
    )
    source, classical, auto = gdalab.summarize(rows)["accuracy"]
    assert auto >= source + 10 and auto > classical


@pytest.mark.real
def test_auto_preserves_accuracy_on_clean_images(shared_data, cat_dog_clip):
    data = gdalab.load_dataset("cifar10[4000:5000]")
    pets = data[(data.labels == 3) | (data.labels == 5)]
    x, labels = pets.images(), torch.tensor(pets.labels == 5)
    output = Auto(cat_dog_clip)(x)
    source_correct = (cat_dog_clip(x).argmax(1) == labels).sum()
    auto_correct = (output.logits.argmax(1) == labels).sum()
    assert auto_correct >= source_correct - 2
    assert output.left_alone.float().mean() > 0.8
