"""A stored result is reused only if it is still valid, and a call computes only missing results."""

import copy
import errno
import functools
import json
import shutil
import threading
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import random_images, tiny_network, tiny_unet, write_images
from diffusers import DDPMPipeline, DDPMScheduler
from fixtures.runs.write_format_2 import (
    RUNS,
    evaluate_finished_run,
    evaluate_unfinished_run,
    load_fixture_classifier,
)
from test_evaluation import assert_rows_equal
from torch import nn

import gdalab
from gdalab import GdalabError, evaluate, load_classifier, load_predictions, summarize
from gdalab.baselines.tent import Tent
from gdalab.evaluation.examples import load_examples
from gdalab.evaluation.plan import SECONDS
from gdalab.evaluation.record import hold_lock
from gdalab.evaluation.store import Store, hash_name
from gdalab.utils.errors import GdalabWarning


@pytest.fixture
def run_directory(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def run_evaluation(arrays, classifier, run_directory):
    def call_evaluate(
        methods="source", corruptions="none", data=arrays, model=classifier, **options
    ):
        defaults = {"batch_size": 4, "out": run_directory}
        return evaluate(data, model, methods, corruptions, **defaults | options)

    return call_evaluate


@pytest.fixture
def saved_counts(monkeypatch):
    """The number of images in the parts that were saved, by method."""
    counts = Counter()
    save_part = Store.save_part

    def count_and_save(store, task, part):
        counts[task.method_name] += len(task.positions)
        save_part(store, task, part)

    monkeypatch.setattr(Store, "save_part", count_and_save)
    return counts


@pytest.fixture
def first_tent_revision(monkeypatch):
    """Let Tent report the revision that the stored runs have."""
    monkeypatch.setattr(Tent, "describe", gdalab.Method.describe)


def read_all_files(directory):
    paths = [path for path in directory.rglob("*") if path.is_file() and path.suffix != ".lock"]
    return {path: path.read_bytes() for path in paths}


@contextmanager
def assert_refused(run_directory, message):
    """The block must raise an error that matches `message`, and change no file."""
    before = read_all_files(run_directory)
    with pytest.raises(GdalabError, match=message):
        yield
    assert read_all_files(run_directory) == before


def assert_recomputed(run_directory, message, call):
    """`call(**options)` must warn, return the rows of a fresh run and keep the old table."""
    old_table = (run_directory / "predictions.csv").read_bytes()
    with pytest.warns(GdalabWarning, match=message):
        rows = call()
    assert_rows_equal(rows, call(out=None))
    assert old_table in [path.read_bytes() for path in run_directory.glob("predictions-*.csv")]


def make_dim_shift(factor):
    return {"dim": lambda x, severity: factor * x}


def make_scaled_method(factor, scope="image"):
    class CustomMethod(gdalab.Method):
        def adapt(self, x):
            return gdalab.Output(factor * self.classifier(x), x)

    CustomMethod.scope = scope
    return CustomMethod


def test_conflicting_settings_are_refused_and_named(run_evaluation, run_directory):
    run_evaluation({"panda": "panda"}, "fog")
    retrained = tiny_network()
    retrained[0].weight.data[3, 1, 1, 1] += 1e-4
    changes_by_message = {
        "images was 24 and is now 5": {"limit": 5},
        "batch_size": {"batch_size": 3},
        "protocol": {"protocol": "continual"},
        "weights": {"model": load_classifier(retrained, list("abcd"))},
        "precision was 'fp32'": {
            "model": load_classifier(tiny_network(), list("abcd"), precision="bf16")
        },
        "method panda, beta was 0.2": {"methods": {"panda": "panda:beta=1"}},
        "fog was built in": {"corruptions": {"fog": lambda x, severity: x}},
    }
    for message, changes in changes_by_message.items():
        with assert_refused(run_directory, message):
            run_evaluation(**changes)
    with (
        hold_lock(run_directory, "rank-0", timeout=0),
        assert_refused(run_directory, "Another run"),
    ):
        run_evaluation()
    (run_directory / "run.json").write_text("{")
    with assert_refused(run_directory, "damaged"):
        run_evaluation()
    (run_directory / "run.json").unlink()
    with assert_refused(run_directory, "without their run.json"):
        run_evaluation()


@pytest.mark.parametrize("options", [{}, {"corruptions": "fog"}, {"seed": 1}])
def test_edited_model_code_is_detected_even_by_a_call_for_other_streams(
    run_evaluation, run_directory, options
):
    class EditedNetwork(nn.Sequential):
        def forward(self, x):
            return super().forward(x.flip(3))

    run_evaluation()
    model = load_classifier(EditedNetwork(*tiny_network()), list("abcd"))
    call = functools.partial(run_evaluation, model=model, **options)
    assert_recomputed(run_directory, "classifier has changed", call)
    assert len(load_predictions(run_directory)) == 24


def test_an_edit_that_affects_one_rare_class_is_detected(run_evaluation, run_directory):
    class ColorClassifier(nn.Module):
        def __init__(self, blue_weight):
            super().__init__()
            self.blue_weight = blue_weight

        def forward(self, x):
            return x.mean((2, 3)) * torch.tensor([5, 5, self.blue_weight])

    y = torch.arange(60) % 2
    y[37] = 2
    data = (torch.eye(3)[y, :, None, None].repeat(1, 1, 8, 8), y)
    run_evaluation(data=data, model=ColorClassifier(5))
    call = functools.partial(run_evaluation, data=data, model=ColorClassifier(-5))
    assert_recomputed(run_directory, "classifier has changed", call)


@pytest.mark.parametrize("scope", ["image", "batch", "stream"])
def test_a_different_method_under_the_same_name_is_detected(run_evaluation, run_directory, scope):
    run_evaluation({"custom": make_scaled_method(2, scope)})
    call = functools.partial(run_evaluation, {"custom": make_scaled_method(2.01, scope)})
    assert_recomputed(run_directory, "method custom has changed", call)


def test_a_changed_update_rule_is_detected(run_evaluation, run_directory):
    def make_tent_factory(sign):
        class CustomMethod(Tent):
            def gradient(self, loss):
                return super().gradient(sign * loss)

        return lambda classifier: CustomMethod(classifier, predict_after=False)

    run_evaluation({"custom": make_tent_factory(1)})
    call = functools.partial(run_evaluation, {"custom": make_tent_factory(-1)})
    assert_recomputed(run_directory, "method custom has changed", call)


def test_an_edited_loss_or_shift_is_detected(run_evaluation, run_directory, prior):
    def make_gda_methods(power):
        losses = {"custom": (0.3, lambda x0, x: (x0 - x).abs().pow(power).mean((1, 2, 3)))}
        return {
            "gda": lambda clf: gdalab.GDA(
                clf, prior=prior, marginal=0, style=0, content=0, losses=losses
            )
        }

    run_evaluation(make_gda_methods(1), make_dim_shift(0.5), limit=4)
    for power, factor, message in [(2, 0.5, "method gda"), (2, 0.6, "shift dim")]:
        arguments = (make_gda_methods(power), make_dim_shift(factor))
        call = functools.partial(run_evaluation, *arguments, limit=4)
        assert_recomputed(run_directory, message, call)


@pytest.mark.parametrize("spec", ["tent", "tent+panda", lambda clf: Tent(clf)])
def test_a_new_revision_is_recomputed(run_evaluation, saved_counts, monkeypatch, spec):
    run_evaluation({"revised": spec})
    saved_counts.clear()
    monkeypatch.setattr(Tent, "describe", lambda self: {"revision": 99, "rate": 1})
    with pytest.warns(GdalabWarning, match="method revised has changed"):
        run_evaluation({"revised": spec})
    assert saved_counts == {"revised": 24}


def test_a_new_revision_of_a_method_of_format_2_is_recomputed(
    run_directory, saved_counts, monkeypatch
):
    shutil.copytree(RUNS / "format_2", run_directory)
    monkeypatch.setattr(Tent, "describe", lambda self: {"revision": 99})
    evaluate_finished_run(run_directory)
    assert saved_counts == {"tent:rate=0.01": 48}


def test_unchanged_user_code_is_reused(run_evaluation, saved_counts, prior, clip):
    def evaluate_new_objects():
        losses = {"custom": (0.3, lambda x0, x: (x0 - x).abs().mean((1, 2, 3)))}
        methods = {
            "custom": make_scaled_method(2),
            "tent": lambda clf: gdalab.method("tent+panda", clf),
            "gda": lambda clf: gdalab.GDA(clf, prior=prior, style=0, steps=2, losses=losses),
        }
        return run_evaluation(methods, make_dim_shift(0.5), model=clip, limit=4)

    rows = evaluate_new_objects()
    saved_counts.clear()
    pd.testing.assert_frame_equal(evaluate_new_objects(), rows)
    assert not saved_counts


def test_another_built_in_method_or_prior_under_one_name_is_recomputed(
    run_evaluation, run_directory, tmp_path
):
    run_evaluation({"custom": "tent"})
    assert_recomputed(run_directory, "custom", functools.partial(run_evaluation, {"custom": "eta"}))

    def save_prior(scale):
        unet = tiny_unet()
        unet.conv_out.weight.data *= scale
        DDPMPipeline(unet, DDPMScheduler()).save_pretrained(tmp_path / "prior")

    call = functools.partial(run_evaluation, f"diffpure:steps=1:prior={tmp_path / 'prior'}")
    save_prior(1)
    call()
    save_prior(2)
    assert_recomputed(run_directory, "method diffpure:steps=1:prior=prior has changed", call)


def test_another_image_size_is_recomputed(run_evaluation, run_directory, tmp_path):
    root = write_images(tmp_path / "set", [f"a/{index}.png" for index in range(4)])
    run_evaluation(data=gdalab.load_dataset(root, size=16))
    call = functools.partial(run_evaluation, data=gdalab.load_dataset(root, size=12))
    assert_recomputed(run_directory, "preprocessing", call)


def test_changed_labels_give_new_rows_and_keep_the_old_table(run_evaluation, run_directory):
    x, y = random_images(12), torch.arange(12) % 4
    run_evaluation(data=(x, y))
    assert run_evaluation(data=(x, 3 - y))["label"].tolist() == (3 - y).tolist()
    assert pd.read_csv(run_directory / "predictions-2.csv")["label"].tolist() == y.tolist()


def test_code_without_a_fingerprint_is_always_recomputed(run_evaluation, saved_counts):
    factors = (factor for factor in [0.5] * 24 + [0.1] * 24)
    shifts = ["fog", {"dim": lambda x, severity: next(factors) * x}]
    run_evaluation("source", shifts)
    saved_counts.clear()
    with pytest.warns(GdalabWarning, match="shift dim has no fingerprint"):
        rows = run_evaluation("source", shifts)
    assert saved_counts == {"source": 24}
    assert_rows_equal(rows, run_evaluation("source", ["fog", make_dim_shift(0.1)], out=None))


def test_an_edited_shift_invalidates_later_streams_of_every_online_method(
    run_evaluation, run_directory
):
    call = functools.partial(run_evaluation, protocol="continual")
    call("tent,bn", [make_dim_shift(0.5), "fog"])
    call("source", [make_dim_shift(0.1), "fog"])
    stored = load_predictions(run_directory)
    assert set(zip(stored["method"], stored["stream"], strict=True)) == {
        ("source", "dim"),
        ("source", "fog"),
        ("bn", "fog"),
    }
    arguments = ("tent,bn", [make_dim_shift(0.1), "fog"])
    assert_rows_equal(call(*arguments), call(*arguments, out=None))


@pytest.mark.parametrize("failing_image", [0, 9])
@pytest.mark.parametrize("corruptions", ["fog", "fog,snow"])
def test_a_failed_shift_blocks_no_continual_call(run_evaluation, failing_image, corruptions):
    x = gdalab.load_dataset((random_images(24), torch.arange(24) % 4)).images()

    def fail_on_one_image(image, severity):
        return image * torch.nan if torch.allclose(image[0], x[failing_image], atol=1e-3) else image

    call = functools.partial(run_evaluation, "tent", protocol="continual")
    with pytest.raises(GdalabError, match="must return float images"):
        call(["fog", {"faulty": fail_on_one_image}])
    assert_rows_equal(call(corruptions), call(corruptions, out=None))


@pytest.mark.parametrize("write_count", [1, 4, 5, 13, 14, 15])
def test_a_failed_write_leaves_no_partial_file_and_resumes(
    run_evaluation, run_directory, monkeypatch, write_count
):
    call = functools.partial(run_evaluation, "tent", limit=16)
    remaining = iter(range(write_count - 1, -100, -1))

    def fail_when_full(descriptor):
        if next(remaining) <= 0:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(GdalabError, match="No space left"):
        patch.setattr("os.fsync", fail_when_full)
        call()
    assert not list(run_directory.rglob("*.partial"))
    (run_directory / f".{'0' * 32}.partial").touch()  # as a killed process leaves it
    assert_rows_equal(call(), call(out=None))
    assert not list(run_directory.rglob("*.partial"))


def test_a_locked_table_does_not_lose_the_rows(run_evaluation, monkeypatch):
    def raise_permission_error(path, table):
        raise PermissionError(errno.EACCES, "Permission denied")

    monkeypatch.setattr("gdalab.evaluation.rows.save_table", raise_permission_error)
    with pytest.warns(GdalabWarning, match="is in use"):
        assert len(run_evaluation()) == 24


@pytest.mark.parametrize("is_symlink", [False, True])
def test_a_changed_file_of_the_same_size_is_detected(
    run_evaluation, run_directory, tmp_path, is_symlink
):
    root = write_images(tmp_path / "set", [f"a/{index}.bmp" for index in range(30)])
    target = root / "a/17.bmp"
    if is_symlink:
        target = target.rename(tmp_path / "target.bmp")
        (root / "a/17.bmp").symlink_to(target)
    dataset = gdalab.load_dataset(root)
    run_evaluation(data=dataset)
    target.write_bytes(target.read_bytes()[:-1] + b"\0")
    with assert_refused(run_directory, "image a/17.bmp has changed"):
        run_evaluation(data=dataset)


def test_a_changed_released_array_or_tensor_is_detected(run_evaluation, run_directory, tmp_path):
    stack = np.random.default_rng(0).integers(256, size=(50, 8, 8, 3), dtype=np.uint8)
    for name, array in {"fog": stack, "snow": stack, "labels": np.arange(50) % 10}.items():
        np.save(tmp_path / f"{name}.npy", array)
    evaluate_released = functools.partial(
        run_evaluation, "source", "fog", tmp_path, tiny_network(10)
    )
    evaluate_released()
    stack[47, 0, 0, 0] ^= 1
    np.save(tmp_path / "fog.npy", stack)
    with assert_refused(run_directory, "image 7 has changed"):
        evaluate_released()

    x, y = random_images(20), torch.arange(20) % 4
    evaluate_in_memory = functools.partial(
        run_evaluation, data=torch.utils.data.TensorDataset(x, y), out=run_directory / "x"
    )
    evaluate_in_memory()
    x[13, 0, 0, 0] = 0
    with assert_refused(run_directory, "image 13 has changed"):
        evaluate_in_memory()


def test_an_unreadable_file_is_evaluated_once_it_is_repaired(run_evaluation, tmp_path):
    root = write_images(tmp_path / "set", [f"a/{index}.png" for index in range(12)])
    file = root / gdalab.load_dataset(root).sample().ids[5]
    original_bytes = file.read_bytes()
    file.write_bytes(original_bytes[:40])
    assert len(run_evaluation("tent,panda", data=root)) == 33
    file.write_bytes(original_bytes)
    assert_rows_equal(
        run_evaluation("tent,panda", data=root), run_evaluation("tent,panda", data=root, out=None)
    )


FILE_MUTATIONS = {
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:50]),
    "emptied": lambda path: path.write_bytes(b""),
    "deleted": Path.unlink,
    "wrong JSON type": lambda path: path.write_text("[1]"),
    "changed digit": lambda path: path.write_bytes(path.read_bytes().replace(b"0.", b"1.", 3)),
    "copied": lambda path: shutil.copy(path, path.with_stem(f"{path.stem} (1)")),
}


@pytest.mark.parametrize("mutation", FILE_MUTATIONS)
def test_damaged_parts_and_states_are_recomputed(run_evaluation, run_directory, mutation):
    expected = run_evaluation("tent,panda", "fog,snow", protocol="continual")
    for path in [
        *run_directory.glob("parts/*/snow-5/8.json"),
        *run_directory.glob("parts/*/fog-5/state.pt"),
    ]:
        FILE_MUTATIONS[mutation](path)
    assert_rows_equal(run_evaluation("tent,panda", "fog,snow", protocol="continual"), expected)


def test_a_missing_rank_is_taken_over_and_a_slow_rank_is_logged(
    run_evaluation, run_directory, monkeypatch
):
    expected = run_evaluation("tent,panda", "fog,snow", out=None)
    monkeypatch.setenv("WORLD_SIZE", "3")
    (run_directory / "parts").mkdir(parents=True)
    waiting, lock_held = threading.Event(), threading.Event()
    monkeypatch.setattr("gdalab.evaluation.worker.POLL_INTERVAL", 0.01)
    monkeypatch.setattr("gdalab.evaluation.worker.Worker._log_waiting", lambda *_: waiting.set())

    def hold_rank_lock():
        with hold_lock(run_directory, "rank-1", timeout=0):
            lock_held.set()
            waiting.wait(60)

    threading.Thread(target=hold_rank_lock).start()
    lock_held.wait()
    assert_rows_equal(run_evaluation("tent,panda", "fog,snow"), expected)
    assert waiting.is_set()


def test_a_rank_does_not_wait_for_one_with_other_fingerprints(
    run_evaluation, run_directory, monkeypatch
):
    expected = run_evaluation(out=None)
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr("gdalab.evaluation.worker.read_record", lambda _: {"fingerprints": {}})
    monkeypatch.setattr("gdalab.evaluation.worker.Worker._log_waiting", lambda *_: pytest.fail())
    (run_directory / "parts").mkdir(parents=True)
    with hold_lock(run_directory, "rank-1", timeout=0):
        assert_rows_equal(run_evaluation(), expected)


def test_an_edited_registered_method_is_recomputed(run_evaluation, run_directory, monkeypatch):
    call = functools.partial(run_evaluation, "custom+panda:beta=0.3")
    monkeypatch.setitem(gdalab.METHODS, "custom", make_scaled_method(2))
    call()
    monkeypatch.setitem(gdalab.METHODS, "custom", make_scaled_method(3))
    assert_recomputed(run_directory, "method custom", call)


@pytest.mark.usefixtures("first_tent_revision")
def test_a_method_of_format_2_whose_name_has_a_path_resumes(
    run_evaluation, run_directory, saved_counts
):
    shutil.copytree(RUNS / "format_2", run_directory)
    old_name, name = "tent:rate=0.01", "/home/me/tent"
    path = run_directory / "run.json"
    path.write_text(path.read_text().replace(old_name, name))
    (run_directory / "parts" / hash_name(old_name)).rename(
        run_directory / "parts" / hash_name(name)
    )
    options = {"severity": 2, "seed": [3, 4], "limit": 12, "batch_size": 100}
    model = load_fixture_classifier()
    run_evaluation({name: old_name}, "contrast", RUNS / "set.npz", model, **options)
    assert not saved_counts and "/home" not in path.read_text()


def test_extending_a_run_computes_only_missing_results(run_evaluation, run_directory, saved_counts):
    run_evaluation("tent", "fog")
    for expected_counts, call in (
        ({"panda": 24}, lambda: run_evaluation("panda", "fog")),
        ({"source": 24, "tent": 24}, lambda: run_evaluation("tent", "snow,fog")),
        ({"source": 24, "tent": 24}, lambda: run_evaluation("tent", "fog", seed=[0, 1])),
        ({}, lambda: run_evaluation("source", "snow")),
    ):
        saved_counts.clear()
        rows = call()
        assert saved_counts == expected_counts
    assert len(rows) == 24 and len(load_predictions(run_directory)) == 7 * 24
    evaluate_all = functools.partial(run_evaluation, "tent,panda", "fog,snow", seed=[0, 1])
    assert_rows_equal(evaluate_all(), evaluate_all(out=None))


def test_rows_whose_parts_were_deleted_are_kept(run_evaluation, run_directory):
    run_evaluation("panda")
    before = (run_directory / "predictions.csv").read_bytes()
    shutil.rmtree(run_directory / "parts")
    run_evaluation("classical", data=(random_images(24, seed=1), torch.arange(24) % 4))
    assert (run_directory / "predictions-2.csv").read_bytes() == before
    assert json.loads((run_directory / "predictions-2.json").read_text())["data"] == "set"
    assert json.loads((run_directory / "run.json").read_text())["data"] != "set"


def test_a_method_that_uses_global_generators_resumes_and_depends_on_the_seed(run_evaluation):
    class RandomMethod(gdalab.Method):
        scope = "image"

        def adapt(self, x):
            return gdalab.Output(torch.randn(len(x), 4), x)

    rows = run_evaluation({"random": RandomMethod}, seed=[0, 1])
    assert_rows_equal(run_evaluation({"random": RandomMethod}, seed=[0, 1]), rows)
    entropies = rows.query("method == 'random'").groupby("seed")["entropy"].agg(list)
    assert entropies[0] != entropies[1]


def test_the_global_seed_is_independent_of_the_shift(run_evaluation):
    observed_seeds = set()

    class SeedRecorder(gdalab.Method):
        def adapt(self, x):
            observed_seeds.add(torch.initial_seed())
            return gdalab.Output(self.classifier(x), x)

    run_evaluation({"recorder": SeedRecorder}, "none,fog,snow", severity=[1, 5], limit=4, out=None)
    assert len(observed_seeds) == 1


def test_pooled_seeds_equal_concatenated_runs(run_evaluation, tmp_path):
    root = write_images(
        tmp_path / "set", [f"{name}/{index}.png" for name in "ab" for index in range(9)]
    )
    evaluate_seeds = functools.partial(
        run_evaluation, {"panda": gdalab.Panda}, "shot_noise", root, limit=12, out=None
    )
    pooled = evaluate_seeds(seed=[0, 1, 2])
    concatenated = pd.concat([evaluate_seeds(seed=seed) for seed in range(3)])
    assert_rows_equal(pooled, concatenated.reset_index(drop=True))
    expected = summarize(pooled).drop(columns=["seconds_per_image", "prediction_bias"])
    assert expected["n"].tolist() == [36, 36] and 12 < expected["images"][0] <= 18
    for rows in (concatenated, concatenated.drop(columns="seed")):
        pd.testing.assert_frame_equal(summarize(rows)[expected.columns], expected)


def test_the_continual_protocol_keeps_state_across_streams(
    run_evaluation, run_directory, arrays, classifier, saved_counts
):
    tent = gdalab.method("tent", classifier, rate=0.05)
    x = gdalab.load_dataset(arrays).images()
    shifted = torch.cat([gdalab.corrupt(x, name, 5) for name in ("snow", "fog")])
    logits = torch.cat([tent(batch).logits for batch in shifted.split(4)])
    expected = gdalab.entropy(logits).tolist()

    def compute_entropies(corruptions, **options):
        rows = run_evaluation("tent:rate=0.05", corruptions, **options)
        return rows.query("method != 'source'")["entropy"].tolist()

    compute_entropies("snow", protocol="continual")
    saved_counts.clear()
    assert compute_entropies("snow,fog", protocol="continual") == pytest.approx(expected, abs=1e-4)
    assert set(saved_counts.values()) == {24}
    assert compute_entropies("snow,fog", out=None)[24:] != pytest.approx(expected[24:], abs=1e-2)
    with assert_refused(run_directory, "order snow 5, fog 5"):
        compute_entropies("fog,snow", protocol="continual")


@pytest.mark.parametrize(
    ("name", "classifier_name"), [("format_1", "resnet50"), ("format_2", "Sequential")]
)
def test_a_finished_run_of_a_released_format_opens(tmp_path, name, classifier_name):
    rows = load_predictions(RUNS / name)
    expected = pd.read_csv(RUNS / name / "predictions.csv", dtype={"image": str})
    settings = rows[["protocol", "order", "batch_size", "batch", "visit"]].drop_duplicates()
    assert settings.to_numpy().tolist() == [["reset", "shuffled", 100, 0, 0]]
    assert "seed" in rows and set(rows.query("method == 'source'")["scope"]) == {"image"}
    pd.testing.assert_frame_equal(rows.filter(expected.columns), expected)
    report_path = gdalab.report(RUNS / name, tmp_path / "report.html")
    assert classifier_name in report_path.read_text(encoding="utf-8")


@pytest.mark.parametrize("name", ["format_1_unfinished", "format_2_unfinished"])
def test_loading_an_unfinished_run_says_how_to_resume_it(name):
    with pytest.raises(GdalabError, match="Repeat its command"):
        load_predictions(RUNS / name)


@pytest.mark.usefixtures("first_tent_revision")
def test_a_finished_run_of_format_2_is_reused_unchanged(run_directory, saved_counts):
    shutil.copytree(RUNS / "format_2", run_directory)
    evaluate_finished_run(run_directory)
    assert not saved_counts
    expected = pd.read_csv(RUNS / "format_2/predictions.csv")
    actual = pd.read_csv(run_directory / "predictions.csv")
    pd.testing.assert_frame_equal(actual[expected.columns], expected)
    assert not (run_directory / "predictions-2.csv").exists()
    assert len(load_examples(run_directory, "tent:rate=0.01")) == 6
    evaluate_finished_run(run_directory)  # the directory now has the current format
    assert not saved_counts


@pytest.mark.usefixtures("first_tent_revision")
def test_user_code_of_format_2_is_never_trusted(run_evaluation, run_directory, saved_counts):
    shutil.copytree(RUNS / "format_2", run_directory)
    model = load_fixture_classifier()
    options = {"severity": 2, "seed": [3, 4], "limit": 12, "batch_size": 100}
    call = functools.partial(run_evaluation, data=RUNS / "set.npz", model=model, **options)
    with assert_refused(run_directory, "custom shift dim changed"):
        call("source", make_dim_shift(0.4))
    edited = copy.deepcopy(model)
    edited.encoder.network.register_forward_hook(lambda module, inputs, output: 2 * output)
    with assert_refused(run_directory, "the classifier"):
        call("source", "contrast", model=edited)
    call({"tent:rate=0.01": lambda clf: Tent(clf, rate=0.01)}, "contrast")
    assert saved_counts == {"tent:rate=0.01": 24}


def assert_source_rows_equal(rows, evaluate_run, monkeypatch):
    """Compare with a fresh run in the data set's order, which formats 1 and 2 gave every seed.

    The stored rows of Tent are those of its first revision, which a fresh run needn't reproduce.
    """
    with monkeypatch.context() as patch:
        patch.setattr("gdalab.evaluation.streams.order_images", lambda y, *_: np.arange(len(y)))
        expected = evaluate_run()
    assert rows["image"].tolist() == expected["image"].tolist()
    is_source = rows["method"] == "source"
    assert_rows_equal(rows[is_source], expected[is_source], tolerance=1e-3)


@pytest.mark.usefixtures("first_tent_revision")
def test_an_unfinished_run_of_format_2_resumes_from_its_saved_state(
    run_directory, saved_counts, monkeypatch
):
    shutil.copytree(RUNS / "format_2_unfinished", run_directory)
    rows = evaluate_unfinished_run(run_directory)
    assert saved_counts == {"source": 16, "tent:rate=0.01": 16}  # of 48 images each
    assert_source_rows_equal(rows, lambda: evaluate_unfinished_run(None), monkeypatch)
    assert_rows_equal(load_predictions(run_directory), rows)


@pytest.mark.usefixtures("first_tent_revision")
def test_an_unfinished_run_of_format_1_resumes_if_its_images_are_unchanged(
    run_evaluation, run_directory, tmp_path, monkeypatch
):
    shutil.copytree(RUNS / "format_1_unfinished", run_directory)
    options = {"model": load_fixture_classifier(), "severity": 2, "seed": 3, "batch_size": 8}
    resume_run = functools.partial(run_evaluation, "tent", "contrast", **options)
    edited = dict(np.load(RUNS / "set.npz"))
    edited["images"][13] = 255 - edited["images"][13]
    np.savez(tmp_path / "edited.npz", **edited)
    with pytest.raises(GdalabError, match="source gives other results"):
        resume_run(data=tmp_path / "edited.npz")

    part_path = next(run_directory.glob("parts/*/*/state.pt")).with_name("8.json")
    stored_seconds = json.loads(part_path.read_text())["rows"][0][SECONDS]
    rows = resume_run(data=RUNS / "set.npz")
    evaluate_again = functools.partial(resume_run, data=RUNS / "set.npz", out=None)
    assert_source_rows_equal(rows, evaluate_again, monkeypatch)
    with assert_refused(run_directory, "image 13 has changed"):
        resume_run(data=tmp_path / "edited.npz")
    # An identical time shows that the part was reused.
    assert rows.query("method == 'tent'")["seconds"].tolist()[8] == round(stored_seconds, 6)
    assert_rows_equal(load_predictions(run_directory), rows)
