"""`restore_images` and the packaged network `restoration`."""

import pytest
import torch
from conftest import random_images
from hypothesis import given
from hypothesis import strategies as st

import gdalab
from gdalab.auto import restoration
from gdalab.denoising import psnr


@pytest.fixture(scope="module")
def photographs():
    return torch.cat([gdalab.load_sample(name) for name in ("cat", "espresso")])


@pytest.mark.parametrize(
    "name, min_gain", [("gaussian_noise", 6), ("impulse_noise", 6), ("contrast", 1)]
)
def test_restored_image_is_closer_to_original(photographs, name, min_gain):
    x = gdalab.corrupt(photographs, name, 3)
    gain = psnr(gdalab.restore_images(x), photographs) - psnr(x, photographs)
    assert gain.mean() > min_gain


def test_clean_photograph_changes_little(photographs):
    assert psnr(gdalab.restore_images(photographs), photographs).min() > 24


@given(st.integers(1, 3), st.integers(1, 70), st.integers(1, 70))
def test_any_size_is_kept_and_batch_is_irrelevant(count, height, width):
    x = random_images(count, height, width)
    original = x.clone()
    restored = gdalab.restore_images(x, precision="fp32")
    assert restored.shape == x.shape and 0 <= restored.min() <= restored.max() <= 1
    assert torch.equal(x, original)
    single = gdalab.restore_images(x[-1:], precision="fp32")
    torch.testing.assert_close(restored[-1:], single, atol=1e-3, rtol=0)


@pytest.mark.parametrize("height, width", [(300, 333), (20, 333)])
def test_tiles_match_one_pass_also_over_flat_region(monkeypatch, height, width):
    x = gdalab.load_sample("palace", 333)[:, :, -height:, :width].clone()
    x[:, :, :, :130] = 0.6 + 0.02 * x[:, :, :, :130]  # alone, such a tile resembles fog
    expected = gdalab.restore_images(x, precision="fp32")
    monkeypatch.setattr(restoration, "TILE_SIZE", 64)
    monkeypatch.setattr(restoration, "MAX_PASS_PIXELS", 64**2)
    assert psnr(gdalab.restore_images(x, precision="fp32"), expected) > 35


def test_prior_without_degradations_is_refused():
    with pytest.raises(gdalab.GdalabError, match="degrade=True"):
        gdalab.restore_images(random_images(1), "photo")
