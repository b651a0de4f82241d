"""`auto`'s shift detection, from clean images and from BatchNorm's running statistics."""

import numpy as np
import pytest
import timm
import torch
from conftest import random_images, write_images
from scipy.spatial.distance import mahalanobis
from torch import nn
from torch.distributions import Normal, kl_divergence

import gdalab
from benchmarks.own_networks import make_quality_task, train_classifier, train_head
from gdalab import GdalabError
from gdalab.auto.domain import (
    EPSILON,
    MAX_DIVERGENCE,
    BatchNormDomain,
    ImageDomain,
    compute_image_statistics,
)
from gdalab.auto.filters import apply_gaussian_blur
from gdalab.auto.method import Auto, Reason
from gdalab.auto.probes import infer_photographs
from gdalab.course.digits import load_shuffled_digits
from gdalab.data.samples import SAMPLES


def compute_gain(classifier, output, x, y):
    """Return the accuracy of `output` minus that of `classifier`, in percentage points."""
    source_correct = (classifier(x).argmax(1) == y).sum()
    adapted_correct = (output.logits.argmax(1) == y).sum()
    return 100 * (adapted_correct - source_correct) / len(y)


@pytest.fixture(scope="module")
def digits():
    torch.manual_seed(0)
    return load_shuffled_digits()


@pytest.fixture(scope="module")
def crops():
    torch.manual_seed(0)
    photographs = torch.cat([gdalab.load_sample(name, 128) for name in SAMPLES])
    tiles = photographs.unfold(2, 32, 8).unfold(3, 32, 8).permute(0, 2, 3, 1, 4, 5).flatten(0, 2)
    return tiles[torch.randperm(len(tiles))]


def test_white_noise_statistics_match_closed_form():
    gray = 0.5 + 0.1 * torch.randn(1, 1, 400, 400, generator=torch.manual_seed(0))
    actual = compute_image_statistics(gray.expand(-1, 3, -1, -1))[0]
    # Luminance is √3·gray. First, second and mixed differences scale the variance by 2, 6 and 4.
    rms = 0.1 * (3 * torch.tensor([2, 2, 6, 6, 4, 0])).sqrt()
    torch.testing.assert_close(actual[5:16:2].exp() - EPSILON, rms, rtol=0.02, atol=1e-4)
    torch.testing.assert_close(actual[4:16:2].exp() - EPSILON, 0.798 * rms, rtol=0.02, atol=1e-4)
    torch.testing.assert_close(actual[17:28:2].exp() - EPSILON, rms / 2, rtol=0.03, atol=1e-4)


def test_distance_is_mahalanobis_and_boundary_covers_held_out_images(crops):
    statistics = compute_image_statistics(crops[:200])
    held_out = crops[200:600]
    domain = ImageDomain.fit(statistics, coverage=0.9, min_std=0.03)
    distances = domain.compute_distance(held_out)
    assert 0.84 < (distances <= 1).float().mean() < 0.96
    precision = np.linalg.inv(np.cov(statistics.T) + 0.03**2 * np.eye(statistics.shape[1]))
    expected = [
        mahalanobis(row, statistics.mean(0), precision)
        for row in compute_image_statistics(held_out)
    ]
    ratios = distances.numpy() / expected
    assert ratios.std() < 1e-3 * ratios.mean()


def test_batch_norm_distance_is_gaussian_kl_divergence():
    layer = nn.BatchNorm2d(3)
    layer.running_mean.fill_(0.4)
    layer.running_var.fill_(0.01)
    network = nn.Sequential(layer, nn.AdaptiveAvgPool2d(1), nn.Flatten())
    x = random_images(45)
    actual = BatchNormDomain(gdalab.load_classifier(network)).compute_distance(x)
    image_distributions = Normal(x.mean((2, 3)), x.std((2, 3), correction=0))
    expected = kl_divergence(image_distributions, Normal(0.4, 0.1)).mean(1)
    torch.testing.assert_close(MAX_DIVERGENCE * actual, expected, rtol=0.01, atol=1e-3)


@pytest.mark.parametrize("has_batch_norm", [True, False])
def test_auto_adapts_digit_network_only_under_shift(digits, has_batch_norm):
    torch.manual_seed(0)
    x, y = digits
    train = slice(1300)
    classifier = train_classifier(x[train], y[train], batch_norm=has_batch_norm)
    auto = Auto(classifier, prior="photo", clean=None if has_batch_norm else x[train])
    x, y = x[1300:1500], y[1300:1500]
    assert auto(x).left_alone.float().mean() > 0.97
    if has_batch_norm:
        shifted = gdalab.corrupt(x, "impulse_noise", 5, table="imagenet")
    else:
        shifted = 0.5 + 0.05 * x
    assert compute_gain(classifier, auto(shifted), shifted, y) > 20
    banded = (0.3 + 0.4 * x + 0.1 * torch.randn(200, 1, 32, 1)).clamp(0, 1)
    assert compute_gain(classifier, auto(banded), banded, y) >= -1


@pytest.mark.parametrize(
    "corruption",
    [lambda x: 0.25 * x, lambda x: x + 0.15 * torch.randn_like(x)],
    ids=["dark", "noisy"],
)
def test_auto_preserves_accuracy_when_corruption_is_the_class(crops, corruption):
    torch.manual_seed(0)
    x, y = make_quality_task(crops, [corruption], [0.1])
    classifier = train_classifier(x[:500], y[:500], pooled=1)
    for clean in (None, x[:500]):
        output = Auto(classifier, prior="photo", clean=clean)(x[500:])
        assert compute_gain(classifier, output, x[500:], y[500:]) >= -1
        if clean is None:
            assert Reason.QUALITY_CLASS in output.reasons


def test_clean_accepts_unlabeled_directory_and_fingerprints_its_contents(classifier, tmp_path):
    write_images(tmp_path, [f"{index}.png" for index in range(20)])
    from_files = gdalab.method(f"auto:clean={tmp_path}", classifier)
    assert from_files(random_images(20)).left_alone.all()
    gdalab.to_pil(random_images(1, seed=5)).save(tmp_path / "0.png")
    assert Auto(classifier, clean=tmp_path).describe() != from_files.describe()


def test_clean_images_are_fitted_once_for_each_half_octave(classifier):
    clean_images = Auto(classifier, clean=random_images(20, 128)).clean_images
    for size in range(80, 150):
        clean_images.get_domain(size)
    assert sorted(clean_images.domains) == [91, 128]


def test_batch_norm_reason_names_remedy(digits):
    x, y = digits
    output = Auto(train_classifier(x[:1300], y[:1300]), diffusion=False)(x[:5])
    assert output.left_alone.all() and all("clean=" in reason for reason in output.reasons)


@pytest.mark.real
@pytest.mark.parametrize("name", ["resnet18.a1_in1k", "vit_small_patch14_dinov2.lvd142m"])
@pytest.mark.parametrize("pretrained", [True, False])
def test_new_head_reads_photographs_if_backbone_is_pretrained(name, pretrained):
    torch.manual_seed(0)
    options = {"img_size": 112} if name.startswith("vit") else {}
    network = timm.create_model(name, pretrained=pretrained, num_classes=5, **options)
    assert infer_photographs(gdalab.load_classifier(network, size=112), True) == pretrained


@pytest.mark.real
def test_backbone_fine_tuned_on_digits_does_not_read_photographs(digits):
    network = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=10).train()
    for x in digits[0][:320].split(16):
        network(x)  # updates BatchNorm's statistics
    assert not infer_photographs(gdalab.load_classifier(network, size=112), True)


@pytest.mark.real
def test_auto_preserves_accuracy_of_digit_head_on_photograph_backbone(digits):
    x, y = nn.functional.interpolate(digits[0][:600], 112, mode="bilinear"), digits[1][:600]
    classifier = train_head(x[:500], y[:500])
    assert compute_gain(classifier, Auto(classifier)(x[500:]), x[500:], y[500:]) >= -2


@pytest.mark.real
def test_auto_helps_object_head_and_spares_quality_head(shared_data):
    torch.manual_seed(0)
    dataset = gdalab.load_dataset("imagenet_tune", size=112)
    x, is_animal = dataset.images(), torch.tensor(dataset.labels < 398).long()
    classifier = train_head(x[::2], is_animal[::2])
    noisy = gdalab.corrupt(x[1::2], "gaussian_noise", 3)
    assert compute_gain(classifier, Auto(classifier)(noisy), noisy, is_animal[1::2]) >= 5

    task = make_quality_task(x[::2], [lambda x: apply_gaussian_blur(x, 1.5)], [0.5])
    assert not Auto(train_head(*task)).photographs


@pytest.mark.parametrize(
    "clean, message",
    [(random_images(5), "at least 20"), ("no/where", "no dataset"), (3, "folder|directory")],
)
def test_invalid_clean_raises_error(classifier, clean, message):
    with pytest.raises(GdalabError, match=message):
        Auto(classifier, clean=clean)
