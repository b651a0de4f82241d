"""The rows that `evaluate` returns and saves, in one process or several."""

import csv
import functools
import json
import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import write_images
from fixtures.runs.write_format_2 import RUNS

import gdalab
from gdalab import CORRUPTIONS, METHODS, GdalabError, evaluate, load_predictions, summarize
from gdalab.evaluation.metrics import compute_calibration_error, compute_prediction_bias
from gdalab.evaluation.store import Store

RUN_OPTIONS = {
    "methods": "classical,panda,tent+panda",
    "corruptions": "fog,shot_noise",
    "batch_size": 5,
}


def assert_rows_equal(actual, expected, tolerance=0.0):
    pd.testing.assert_frame_equal(
        actual.drop(columns="seconds"), expected.drop(columns="seconds"), rtol=0, atol=tolerance
    )


def test_source_rows_equal_the_classifier_predictions(arrays, classifier, tmp_path):
    rows = evaluate(
        arrays, classifier, "source", "none,fog", [1, 4], seed=3, batch_size=7, out=tmp_path
    )
    x = gdalab.load_dataset(arrays).images()[rows["image"][:24].astype(int).tolist()]
    logits = classifier(
        torch.cat([x, gdalab.corrupt(x, "fog", 1, 3), gdalab.corrupt(x, "fog", 4, 3)])
    )
    assert rows["prediction"].tolist() == logits.argmax(1).tolist()
    assert rows["entropy"].tolist() == pytest.approx(gdalab.entropy(logits).tolist(), abs=1e-4)
    assert summarize(rows)["condition"].tolist() == ["clean", "separate 1", "separate 4"]
    assert_rows_equal(load_predictions(tmp_path), rows)
    record = json.loads((tmp_path / "run.json").read_text())
    assert record["format_version"] == 3
    assert record["streams"][0]["seed"] == 3
    assert "torch" in record["versions"]


def test_class_order_sorts_a_mixed_stream_and_keeps_its_corruptions(arrays, classifier):
    rows = evaluate(arrays, classifier, "source", "mixed", limit=8, order="class")
    assert rows["label"].is_monotonic_increasing
    assert rows["shift"].tolist() == [CORRUPTIONS[int(image)] for image in rows["image"]]


def test_methods_and_corruptions_accept_names_dicts_and_lists(arrays, classifier):
    methods = [" bn ", "", {"strong": "panda:beta=1", "custom": gdalab.Panda}]
    corruptions = [" fog ", "", {"flip": lambda x, severity: x.flip(3)}, "fog"]
    rows = evaluate(arrays, classifier, methods, corruptions, limit=4, examples=False)
    assert rows["method"].unique().tolist() == ["source", "bn", "strong", "custom"]
    assert rows["stream"].unique().tolist() == ["fog", "flip"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"methods": gdalab.Panda}, "methods must contain names"),
        ({"methods": {1: "panda"}}, "methods must contain names"),
        ({"methods": {"custom": 1}}, r"methods\['custom'\] must be a function"),
        ({"corruptions": None}, "corruptions must contain names"),
        ({"corruptions": ""}, "corruptions must contain at least one"),
        ({"corruptions": {"all": lambda x, severity: x}}, "got 'all'"),
        ({"seed": []}, "seed must contain at least one"),
    ],
)
def test_invalid_arguments_are_named(arrays, classifier, options, message):
    with pytest.raises(GdalabError, match=message):
        evaluate(arrays, classifier, **{"methods": "source"} | options)


@pytest.fixture(scope="module")
def uninterrupted_rows(classifier):
    return evaluate(RUNS / "set.npz", classifier, **RUN_OPTIONS)


@pytest.mark.parametrize("save_count", [0, 7, 19, 33])
@pytest.mark.parametrize("after_saving", [False, True])
def test_an_interrupted_run_resumes_to_the_same_result(
    uninterrupted_rows, classifier, tmp_path, monkeypatch, save_count, after_saving
):
    save_part = Store.save_part
    call_count = 0

    def save_or_interrupt(*arguments):
        nonlocal call_count
        call_count += 1
        should_interrupt = call_count == save_count + 1
        if after_saving or not should_interrupt:
            save_part(*arguments)
        if should_interrupt:
            raise KeyboardInterrupt

    monkeypatch.setattr(Store, "save_part", save_or_interrupt)
    with pytest.raises(KeyboardInterrupt):
        evaluate(RUNS / "set.npz", classifier, out=tmp_path, **RUN_OPTIONS)
    assert_rows_equal(
        evaluate(RUNS / "set.npz", classifier, out=tmp_path, **RUN_OPTIONS), uninterrupted_rows
    )
    assert call_count <= 40 + 1  # the run has 40 parts, and at most one was repeated


@pytest.mark.real
def test_torchrun_equals_one_process_and_resumes_with_another_count(tmp_path, request):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)  # as torchrun does; Adam would amplify differences in rounding
    pixels = np.random.default_rng(0).integers(256, size=(8, 32, 32, 3), dtype=np.uint8)
    np.savez(
        tmp_path / "set.npz", images=pixels, labels=np.arange(8) % 2, classes=["tench", "goldfish"]
    )
    arguments = {"methods": "tent", "corruptions": "fog,snow", "batch_size": 4}
    model = gdalab.load_classifier("resnet50", precision="fp32")
    expected = evaluate(tmp_path / "set.npz", model, out=tmp_path / "out", **arguments)
    for file in [*(tmp_path / "out").glob("parts/*/*/4.json"), tmp_path / "out/predictions.csv"]:
        file.unlink()
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        "--local-addr=127.0.0.1",
    ]
    options = [f"--{name.replace('_', '-')}={value}" for name, value in arguments.items()]
    command = [*launcher, "-m", "gdalab", "evaluate", "--data=set.npz", "--out=out", *options]
    subprocess.run(
        command,
        cwd=tmp_path,
        check=True,
        env=os.environ | {"GDALAB_PRECISION": "fp32", "OMP_NUM_THREADS": "1"},
        timeout=300,
    )
    assert (tmp_path / "out/parts/rank-1.lock").exists() or os.name == "nt"
    assert_rows_equal(load_predictions(tmp_path / "out"), expected, tolerance=1e-4)


def test_unreadable_images_are_reported_and_formulas_are_escaped(tmp_path, clip):
    root = write_images(tmp_path / "set", ["=1+1/a, é.png", "<b>$x${0}/b.png", "NA/c.png"])
    (root / "NA/broken.jpg").write_bytes(b"")
    rows = evaluate(
        root, clip.with_classes(["=1+1", "<b>$x${0}", "NA"]), "source", out=tmp_path / "out"
    )
    assert len(rows) == 3 and "broken.jpg" in rows.attrs["unreadable"][0]
    with (tmp_path / "out/predictions.csv").open(encoding="utf-8-sig") as file:
        cells = [cell for row in csv.reader(file) for cell in row]
    assert "'=1+1/a, é.png" in cells and not any(cell.startswith("=") for cell in cells)
    assert_rows_equal(load_predictions(tmp_path / "out"), rows)


def test_a_registered_method_is_evaluated_and_receives_only_pixels(arrays, classifier, monkeypatch):
    monkeypatch.setitem(METHODS, "mirror", None)
    observed_inputs = []

    @gdalab.register_method("mirror")
    class Mirror(gdalab.Method):
        def adapt(self, x):
            observed_inputs.append((type(x), vars(x), set(vars(self))))
            return gdalab.Output(self.classifier(x.flip(3)), x)

    rows = evaluate(arrays, classifier, "mirror,mirror+panda")
    expected = classifier(gdalab.load_dataset(arrays).images().flip(3)).argmax(1)
    assert rows[rows["method"] == "mirror"]["prediction"].tolist() == expected.tolist()
    assert observed_inputs == [(torch.Tensor, {}, {"classifier", "seed"})] * 2


def test_calibration_error_and_prediction_bias_match_closed_forms():
    confidence, correct = pd.Series([0.9, 0.9, 0.3, 0.3]), pd.Series([1, 0, 1, 0])
    assert compute_calibration_error(confidence, correct) == pytest.approx(0.3)
    assert compute_prediction_bias(pd.Series([0, 0, 0, 2]), pd.Series([0, 1, 0, 1])) == 1
