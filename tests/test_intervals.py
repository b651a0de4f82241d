"""The paired confidence interval: known values, invariants and simulated coverage."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.signal import lfilter
from scipy.special import expit
from scipy.stats import binomtest

from gdalab.evaluation.intervals import compute_paired_interval, format_interval, list_clusterings

SCOPES = ("image", "batch", "stream")
MAX_WIDTH_RATIO = 2.78 / 1.96  # Student's quantile for five segments, over the normal one


def compute_interval(changes):
    """`changes` has the shape [images] or [images,shifts]."""
    changes = np.reshape(changes, (len(changes), -1))
    images = np.repeat(np.arange(len(changes)), changes.shape[1])
    return compute_paired_interval(pd.Series(changes.ravel()), pd.Series(images))


def test_interval_matches_a_published_example():
    """Fagerland, Lydersen and Laake (2014) give Tango's interval for 1 and 7 changes in 21."""
    assert compute_interval([1] + 7 * [-1] + 13 * [0]) == pytest.approx((-0.517, -0.026), abs=5e-4)


def test_interval_without_changes_equals_the_wilson_bound():
    bound = binomtest(0, 5).proportion_ci(method="wilson").high
    assert compute_interval([0] * 5) == pytest.approx((-bound, bound))


@given(st.lists(st.sampled_from([-1, 0, 1]), min_size=1, max_size=40))
def test_interval_is_bounded_symmetric_and_invariant_to_duplicates(changes):
    low, high = compute_interval(changes)
    assert -1 <= low <= np.mean(changes) <= high <= 1 and high - low > 0.05
    assert compute_interval(np.tile(np.array(changes)[:, None], 15)) == pytest.approx((low, high))
    assert compute_interval(-np.array(changes)) == pytest.approx((-high, -low))


@pytest.mark.parametrize("image_count", [5, 30, 300])
@pytest.mark.parametrize(("fixed", "broken"), [(0.02, 0.01), (0.15, 0.05), (0.3, 0.3), (0.6, 0.02)])
def test_interval_covers_the_gain_of_independent_rows(image_count, fixed, broken):
    draws = np.random.default_rng(0).choice(
        [1, -1, 0], (1000, image_count), p=[fixed, broken, 1 - fixed - broken]
    )
    # The interval is independent of the order, so compute it once for each distinct sample.
    samples, frequencies = np.unique(np.sort(draws, axis=1), axis=0, return_counts=True)
    low, high = np.array([compute_interval(changes) for changes in samples]).T
    is_covered = (low <= fixed - broken) & (fixed - broken <= high)
    assert np.average(is_covered, weights=frequencies) > 0.925


@pytest.mark.parametrize("image_count", [5, 30, 300])
@pytest.mark.parametrize("effect_scale", [0, 1.5, 6])
def test_interval_covers_the_gain_of_rows_correlated_within_images(image_count, effect_scale):
    rng = np.random.default_rng(0)
    image_effects = effect_scale * rng.normal(size=(600, image_count, 1))
    fixed = rng.random((600, image_count, 15)) < expit(image_effects - 1.5)
    draws = np.where(fixed, 1, -1 * (rng.random(fixed.shape) < expit(-image_effects - 3)))
    low, high = np.array([compute_interval(changes) for changes in draws]).T
    assert np.mean((low <= draws.mean()) & (draws.mean() <= high)) > 0.925
    if image_count == 300:  # the width is close to that of the normal interval
        assert np.mean(high - low) < 1.25 * 2 * 1.96 * draws.mean((1, 2)).std()


def simulate_rows(rng, effects, batch_size=20):
    """`effects` [seeds,shifts,images] is added to the log-odds that the method is correct."""
    seed, shift, position = np.indices(effects.shape).reshape(3, -1)
    orders = np.array([rng.permutation(effects.shape[2]) for _ in effects])
    image = orders[seed, position]
    source_correct = rng.random(effects.shape[2])[image] < 0.5  # alike under all shifts and seeds
    method_correct = rng.random(len(image)) < expit(effects.ravel() + 2 * source_correct - 1)
    return pd.DataFrame(
        {
            "change": method_correct.astype(int) - source_correct,
            "image": image,
            "seed": seed,
            "shift": shift,
            "batch": position // batch_size,
        }
    )


def draw_batch_effects(rng):
    return np.repeat(1.5 * rng.normal(size=(1, 1, 10)), 20, axis=2)


def draw_batch_effects_under_shifts(rng):
    """The shifts' own effects are fixed, and cancel."""
    return draw_batch_effects(rng) + np.array([-2, 0, 2])[:, None]


def draw_drifting_effects(rng):
    """An autoregressive process over 50 batches, with a correlation of 0.8."""
    process = lfilter([1], [1, -0.8], 0.7 * rng.normal(size=80))[30:]
    return np.repeat(process, 20)[None, None]


def draw_seed_effects(rng):
    return np.broadcast_to(rng.normal(size=(5, 1, 1)), (5, 2, 100))


def draw_no_effects(rng):
    return np.zeros((3, 2, 100))


def simulate_intervals(scope, draw_effects, trial_count=150):
    """The true gain is 0, because every simulation is symmetric."""
    rng = np.random.default_rng(0)
    intervals = []
    for _ in range(trial_count):
        rows = simulate_rows(rng, draw_effects(rng))
        clusterings = list_clusterings(rows, {scope})
        intervals.append(compute_paired_interval(rows["change"], rows["image"], clusterings))
    return np.array(intervals).T


@pytest.mark.parametrize(
    ("scope", "narrower_scope", "draw_effects"),
    [
        ("batch", "image", draw_batch_effects),
        ("batch", "image", draw_batch_effects_under_shifts),
        ("stream", "batch", draw_drifting_effects),
        ("stream", "batch", draw_seed_effects),
    ],
)
def test_interval_covers_the_gain_of_dependent_rows(scope, narrower_scope, draw_effects):
    low, high = simulate_intervals(scope, draw_effects)
    assert np.mean((low <= 0) & (high >= 0)) > 0.9
    low, high = simulate_intervals(narrower_scope, draw_effects, trial_count=60)
    assert np.mean((low <= 0) & (high >= 0)) < 0.8


def test_interval_of_a_stream_method_stays_narrow_without_dependence():
    widths = [np.diff(simulate_intervals(scope, draw_no_effects, 40), axis=0) for scope in SCOPES]
    assert np.median(widths[2] / widths[0]) < MAX_WIDTH_RATIO


def test_interval_ignores_fixed_differences_between_shifts():
    def draw_effects(rng):
        return np.broadcast_to(np.array([-4, 4])[:, None], (1, 2, 200))

    widths = [np.diff(simulate_intervals(scope, draw_effects, 20), axis=0) for scope in SCOPES]
    assert np.median(widths[2] / widths[0]) < MAX_WIDTH_RATIO


@pytest.mark.parametrize("scope", SCOPES)
@pytest.mark.parametrize("image_count", [1, 100, 50_000])
def test_interval_without_changes_has_distinct_printed_bounds(scope, image_count):
    images = np.arange(image_count)
    rows = pd.DataFrame({"change": 0, "image": images, "seed": 0, "batch": images // 20})
    clusterings = list_clusterings(rows, {scope})
    low, high = compute_paired_interval(rows["change"], rows["image"], clusterings)
    printed_low, printed_high = format_interval(100 * low, 100 * high)
    assert float(printed_low) < 0 < float(printed_high)
