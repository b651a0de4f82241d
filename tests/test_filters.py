"""The repairs that use no network."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

import gdalab
from gdalab.auto.filters import apply_median_filter, stretch_contrast


@pytest.fixture(scope="module")
def photo():
    return stretch_contrast(gdalab.load_sample("espresso"))


@given(st.integers(1, 9), st.integers(1, 9), st.integers(0, 1000))
def test_median_filter_matches_scipy(height, width, seed):
    x = torch.randint(6, (1, 3, height, width), generator=torch.manual_seed(seed)) / 5
    expected = ndimage.median_filter(x.numpy(), (1, 1, 3, 3), mode="nearest")
    assert np.array_equal(apply_median_filter(x).numpy(), expected)


def test_median_filter_removes_impulse_noise(photo):
    noisy = gdalab.corrupt(photo, "impulse_noise", 2)
    assert (apply_median_filter(noisy) - photo).norm() < 0.3 * (noisy - photo).norm()


def test_stretch_contrast_inverts_contrast_reduction(photo):
    torch.testing.assert_close(stretch_contrast(0.4 + 0.1 * photo), photo, atol=1e-4, rtol=0)
