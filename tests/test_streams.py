"""A run is the experiment that was asked for: its streams, their order and its columns."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from test_evaluation import assert_rows_equal

import gdalab
from gdalab import GdalabError, evaluate, load_predictions
from gdalab.evaluation.orders import order_images


def test_returning_streams_equal_a_plain_loop(arrays, classifier, tmp_path):
    options = {"protocol": "continual", "batch_size": 8, "out": tmp_path / "run"}
    evaluate(arrays, classifier, "tent:rate=0.05", "fog,snow,fog", 1, **options)
    rows = evaluate(arrays, classifier, "tent:rate=0.05", "fog,snow,fog", [1, 3, 1], **options)
    assert_rows_equal(load_predictions(tmp_path / "run"), rows)

    tent = gdalab.method("tent", classifier, rate=0.05)
    x = gdalab.load_dataset(arrays).images()
    sequence = [(name, severity) for severity in (1, 3, 1) for name in ("fog", "snow", "fog")]
    shifted = torch.cat([gdalab.corrupt(x, name, severity) for name, severity in sequence])
    expected = gdalab.entropy(torch.cat([tent(batch).logits for batch in shifted.split(8)]))
    rows = rows.query("method != 'source'")
    assert rows["entropy"].tolist() == pytest.approx(expected.tolist(), abs=1e-4)
    assert rows["visit"].tolist()[::24] == [0, 0, 1, 0, 0, 1, 2, 1, 3]
    assert rows["batch"].tolist() == [index // 8 for index in range(24)] * 9


@pytest.mark.parametrize("order", ["shuffled", "class", "dirichlet:0.5"])
def test_each_seed_has_its_own_order_of_the_same_shifted_images(arrays, classifier, order):
    rows = evaluate(arrays, classifier, "source", "mixed", seed=[0, 1, 2], order=order)
    assert rows.groupby("seed")["image"].agg(tuple).nunique() == 3
    assert (rows.groupby("image")["shift"].agg(["nunique", "size"]) == [1, 3]).all(axis=None)


def test_rows_name_their_experiment(arrays, classifier):
    options = {"protocol": "continual", "order": "dirichlet:1e-1", "batch_size": 12}
    rows = evaluate(arrays, classifier, "panda,tent", **options)
    columns = rows[["protocol", "order", "batch_size", "scope"]].drop_duplicates()
    assert columns.to_numpy().tolist() == [
        ["continual", "dirichlet:0.1", 12, scope] for scope in ("image", "batch", "stream")
    ]


@given(
    st.lists(st.integers(0, 9), min_size=1, max_size=80),
    st.sampled_from(["shuffled", "class", "dirichlet:1e-300", "dirichlet:0.1", "dirichlet:1e300"]),
    st.integers(0, 2**63),
)
def test_every_order_is_a_permutation(labels, order, seed):
    indices = order_images(np.array(labels), order, seed, shuffle=True)
    assert sorted(indices) == list(range(len(labels)))


def test_dirichlet_order_runs_from_whole_classes_to_equal_shares():
    labels = np.arange(1000) % 10

    def count_runs(alpha):
        ordered = labels[order_images(labels, f"dirichlet:{alpha}", 0, shuffle=True)]
        return 1 + np.count_nonzero(np.diff(ordered))

    assert count_runs(1e-9) == 10  # each class fills one chunk
    assert 91 <= count_runs(1e9) <= 100  # each chunk has each class; neighboring runs may join
    assert 10 < count_runs(0.1) < count_runs(1) < 91


@pytest.mark.parametrize(
    "order", ["dirichlet", "dirichlet:", "dirichlet:0", "dirichlet:-1", "dirichlet:nan", "sorted"]
)
def test_an_invalid_order_is_named(arrays, classifier, order):
    with pytest.raises(GdalabError, match="order"):
        evaluate(arrays, classifier, "source", order=order)


def test_two_shifts_with_one_name_are_refused(arrays, classifier):
    shifts = [{"dim": lambda x, severity: x / 2}, {"dim": lambda x, severity: x / 3}]
    with pytest.raises(GdalabError, match="two different functions named 'dim'"):
        evaluate(arrays, classifier, "source", shifts)
