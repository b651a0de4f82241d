"""The prior that comes with the package."""

import pytest
import torch
from conftest import random_images
from hypothesis import given
from hypothesis import strategies as st
from skimage.restoration import denoise_nl_means
from torch.nn import functional as F

import gdalab
from gdalab.auto.filters import apply_gaussian_blur
from gdalab.denoising import denoise, psnr
from gdalab.models.prior import Prior
from gdalab.models.prior_factory import WEIGHTS_DIRECTORY
from gdalab.utils.device import Runtime


@pytest.fixture(scope="module")
def photo():
    return gdalab.load_prior("photo", precision="fp32")


def add_noise(x, std):
    return x + std * torch.randn(x.shape, generator=torch.Generator().manual_seed(0))


def test_photo_is_small_and_needs_no_download(monkeypatch):
    monkeypatch.setattr("socket.socket", None)
    assert gdalab.load_prior().name == "photo"
    assert sum(file.stat().st_size for file in (WEIGHTS_DIRECTORY / "photo").iterdir()) < 10**7


@pytest.mark.parametrize("std", [0.03, 0.1, 0.38])
@pytest.mark.parametrize("name", ["cat", "espresso"])
def test_photo_beats_non_local_means(photo, name, std):
    clean = gdalab.load_sample(name)
    noisy = add_noise(clean, std)
    options = {"patch_size": 5, "patch_distance": 6, "h": 0.6 * std, "sigma": std}
    classical = torch.from_numpy(denoise_nl_means(noisy[0].numpy(), channel_axis=0, **options))
    assert psnr(denoise(photo, noisy, std), clean) > psnr(classical[None].clamp(0, 1), clean) + 0.5


@pytest.mark.parametrize("std", [1.0, 1.77, 4.0])
def test_at_deep_levels_it_beats_the_best_blur(photo, std):
    clean = torch.cat([gdalab.load_sample(name) for name in ("cat", "espresso", "palace")])
    noisy = add_noise(clean, std)
    blurred = [
        psnr(apply_gaussian_blur(noisy, width).clamp(0, 1), clean).mean()
        for width in (2, 4, 6, 9, 14, 20)
    ]
    assert psnr(denoise(photo, noisy, std), clean).mean() > max(blurred)


@given(st.integers(1, 70), st.integers(1, 70), st.integers(0, 999))
def test_any_size_at_any_level(photo, height, width, t):
    alpha_bar, x = photo.alpha_bar[t], 2 * random_images(1, height, width) - 1
    x_t = add_noise(alpha_bar.sqrt() * x, (1 - alpha_bar).sqrt())
    noise, _ = photo.predict(x_t, torch.tensor([t]))
    x0 = (x_t - (1 - alpha_bar).sqrt() * noise) / alpha_bar.sqrt()
    assert x0.shape == x.shape and x0.abs().max() < 1.5
    assert all(layer.isfinite().all() for layer in photo.features(x))


@pytest.mark.parametrize("side", [217, 218, 221, 224])
def test_the_borders_of_odd_sizes_are_denoised_too(photo, side):
    clean = gdalab.load_sample("cat", side)
    error = denoise(photo, add_noise(clean, 0.2), 0.2) - clean
    for border in (error[..., -1], error[..., -1, :], error[..., 0], error[..., 0, :]):
        assert border.square().mean().sqrt() < 0.06


def test_photo_features_find_a_patch_again_under_noise(photo):
    clean = gdalab.load_sample("espresso", 96)
    pairs = (photo.features(2 * x - 1) for x in (clean, add_noise(clean, 0.18)))
    for before, after in zip(*pairs, strict=True):
        keys, queries = (F.normalize(layer.flatten(0, 2)) for layer in (before, after))
        is_own_position = (queries @ keys.T).argmax(1) == torch.arange(len(keys))
        assert is_own_position.float().mean() > 0.4  # chance is below 0.01


@pytest.mark.real
@pytest.mark.parametrize(
    "name", ["auto:photographs=True:deblur=False", "gda:style=0", "dda:steps=2", "diffpure:steps=2"]
)
@pytest.mark.parametrize(("side", "expected"), [(32, "small"), (65, "photo")])
def test_the_default_prior_follows_the_images_size(classifier, name, side, expected):
    x = gdalab.corrupt(gdalab.load_sample("cat", side), "gaussian_noise", 5)
    default = gdalab.method(name, classifier)(x)
    for prior in ("small", "photo"):
        named = gdalab.method(name, classifier, prior=prior)(x)
        same = all(torch.equal(named.stages[key], value) for key, value in default.stages.items())
        assert same == (prior == expected)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_reduced_precision_keeps_its_gradients(photo, precision):
    gradients = []
    for prior in (photo, gdalab.load_prior("photo", precision=precision)):
        x = add_noise(2 * gdalab.load_sample("cat", 32) - 1, 0.2).requires_grad_()
        outputs = [prior.predict(x, torch.tensor([60]))[0], *prior.features(x)]
        loss = 1e-6 * sum(output.square().mean() for output in outputs)
        gradients += torch.autograd.grad(loss, x)
    assert (gradients[1] - gradients[0]).norm() < 0.1 * gradients[0].norm()


def test_samples_are_seeded_and_independent_of_their_count(photo):
    state = torch.get_rng_state()
    images = photo.sample(count=3, size=24, seed=0, steps=10)
    assert images.shape == (3, 3, 24, 24) and images.min() >= 0 and images.max() <= 1
    assert torch.pdist(images.flatten(1)).min() > 1
    torch.testing.assert_close(photo.sample(1, 24, 0, steps=10), images[:1], atol=0.01, rtol=0)
    assert not torch.allclose(photo.sample(1, 24, 1, steps=10), images[:1], atol=0.05)
    assert torch.equal(torch.get_rng_state(), state)


def test_samples_of_a_gaussian_prior_have_its_mean_and_variance():
    """For pixels from N(0.2, 0.3²), the exact denoiser is linear."""

    class GaussianPrior(Prior):
        def predict(self, x_t, t):
            alpha_bar = self.alpha_bar[t].view(-1, 1, 1, 1)
            variance = alpha_bar * 0.3**2 + 1 - alpha_bar
            return (1 - alpha_bar).sqrt() * (x_t - alpha_bar.sqrt() * 0.2) / variance, None

    pixels = 2 * GaussianPrior("gaussian", Runtime.choose()).sample(4, 32, steps=500) - 1
    assert float(pixels.mean()) == pytest.approx(0.2, abs=0.01)
    assert float(pixels.std()) == pytest.approx(0.3, abs=0.02)


@pytest.mark.parametrize("settings", [{"count": 0}, {"size": 10**4}, {"seed": -1}], ids=str)
def test_invalid_sample_arguments_are_refused(photo, settings):
    with pytest.raises(gdalab.GdalabError, match=next(iter(settings))):
        photo.sample(**settings)
