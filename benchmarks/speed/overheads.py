"""The time spent outside the methods: startup, evaluation, reports and the app."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

import gdalab
from benchmarks.speed.harness import (
    Config,
    Timing,
    format_overhead,
    format_speedup,
    format_timing,
    time_call,
)
from gdalab.cli.bench import make_noisy_images
from gdalab.data.classes import CIFAR10_CLASSES
from gdalab.plot.canvas import figure_to_png
from gdalab.plot.images import image_grid
from gdalab.widgets.gda_page import Screen
from gdalab.widgets.inputs import register_object
from gdalab.widgets.recording import Recorder, View

FIGURE_FILE_COUNT = 50


def measure_startup(config: Config) -> Iterator[str]:
    """Time whole commands, including imports. The memory shown is this process's, not theirs."""
    with tempfile.TemporaryDirectory() as directory:

        def time_command(*arguments: str) -> Timing:
            return time_call(partial(_run_command, directory, *arguments))

        yield format_timing("gdalab --help", time_command("--help"))
        if not config.pretrained:
            return
        images = {"clean": gdalab.load_sample("cat", None), "noisy": make_noisy_images(1, 224)}
        for name, x in images.items():
            gdalab.to_pil(x).save(Path(directory, f"{name}.png"))
            timing = time_command("adapt", f"{name}.png")
            yield format_timing(f"gdalab adapt, a {name} photograph", timing)


def measure_figures(config: Config) -> Iterator[str]:
    """Compare the CPU time of whole `adapt` commands, with figures and without."""
    if not config.pretrained:
        return
    samples = [gdalab.load_sample(name) for name in ("cat", "espresso", "tripod")]
    corruptions = ["gaussian_noise", "defocus_blur", "fog", "contrast", "jpeg_compression"]
    for name in ("clean", "corrupted"):
        with tempfile.TemporaryDirectory() as directory:
            Path(directory, name).mkdir()
            for index in range(FIGURE_FILE_COUNT):
                x = samples[index % len(samples)]
                if name == "corrupted":
                    x = gdalab.corrupt(x, corruptions[index % len(corruptions)], severity=3)
                gdalab.to_pil(x).save(Path(directory, name, f"{index}.png"))
            without_figures = _time_child_cpu(directory, "adapt", name, "--no-figures")
            with_figures = _time_child_cpu(directory, "adapt", name)
        title = f"adapt, {FIGURE_FILE_COUNT} {name} files: figures / none"
        yield format_overhead(title, with_figures, without_figures.seconds, limit=1.6)


def _time_child_cpu(directory: str, *arguments: str) -> Timing:
    """Run a command. Windows reports no CPU time for child processes, so it gets the wall time."""
    start = os.times()
    timing = time_call(partial(_run_command, directory, *arguments), repeats=1, warm_up=False)
    end = os.times()
    seconds = end.children_user + end.children_system - start.children_user - start.children_system
    return replace(timing, seconds=seconds or timing.seconds)


def _run_command(directory: str, *arguments: str) -> None:
    command = [sys.executable, "-m", "gdalab", *arguments]
    subprocess.run(command, capture_output=True, check=True, cwd=directory)


def measure_runner(config: Config) -> Iterator[str]:
    """Compare `evaluate` with the model alone."""
    clip = config.load_classifier("clip-b32")
    x = make_noisy_images(100, 32)
    seconds_per_image = time_call(partial(gdalab.method("source", clip), x)).seconds / len(x)
    for count in (100, 1000):
        dataset = _make_dataset(count)
        with tempfile.TemporaryDirectory() as out:
            run_evaluation = partial(
                gdalab.evaluate, dataset, clip, "source", "motion_blur", out=out, progress=False
            )
            timing = time_call(run_evaluation, repeats=1, warm_up=False)
        title = f"evaluate / the model alone, {count} images"
        yield format_overhead(title, timing, seconds_per_image * count, limit=1.1)


def measure_reports(config: Config) -> Iterator[str]:
    """Check that a report's time is at most linear in the number of rows."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "report.html")
        small = time_call(partial(gdalab.report, _make_predictions(10_000), path), repeats=1)
        large = time_call(partial(gdalab.report, _make_predictions(100_000), path), repeats=1)
    yield format_timing("a report on 10,000 rows", small)
    yield format_overhead("a report on 100,000 rows / on 10,000", large, small.seconds, limit=11)


def measure_app(config: Config) -> Iterator[str]:
    """Time the app's response to a new weight, a new image and the step slider."""
    classifier = register_object("model", config.load_classifier("resnet50"))
    style_model = register_object("model", config.load_classifier("clip-b32"))
    screen = Screen()
    step_count = 3

    def make_view(prior_name: str) -> View:
        prior = register_object("prior", config.load_prior(prior_name))
        settings = (("prior", prior), ("style_model", style_model), ("steps", step_count))
        return View("espresso", 0, 224, "gaussian_noise", 3, classifier, (), settings)

    def time_weight_change(view: View, repeats: int) -> Timing:
        recorder = Recorder()
        list(recorder.record(view))
        changed_view = replace(view, settings=(*view.settings, ("marginal", 0.3)))

        def record_until_result() -> None:
            recorder.finished.clear()
            for recording in recorder.record(changed_view):
                screen.show(recording)
                if recording.answer:
                    return

        return time_call(record_until_result, repeats, warm_up=False)

    def advance_step_slider() -> None:
        screen.scrubber.value = screen.scrubber.value % step_count + 1

    view = make_view("photo")
    timing = time_weight_change(view, repeats=3)
    baseline = time_weight_change(make_view("small"), repeats=1)
    title = "app: a weight changes, photo against small"
    yield format_speedup(title, timing, baseline.seconds, target=5)

    timing = time_call(lambda: screen.show(next(Recorder().record(view))))
    yield format_timing("app: the first frame of a new image", timing)

    screen.show(list(Recorder().record(view))[-1])
    timing = time_call(advance_step_slider)
    baseline = time_call(lambda: figure_to_png(image_grid(torch.rand(6, 3, 224, 224))))
    yield format_overhead("app: one scrub / redrawing", timing, baseline.seconds, limit=0.2)


def _make_dataset(image_count: int) -> Any:
    labels = np.resize(CIFAR10_CLASSES, image_count)
    return gdalab.load_dataset((make_noisy_images(image_count, 32).cpu(), labels))


def _make_predictions(row_count: int) -> pd.DataFrame:
    """Generate random predictions of four methods on ten corruptions."""
    levels = {
        "stream": gdalab.CORRUPTIONS[:10],
        "method": ["source", "a", "b", "c"],
        "position": range(row_count // 40),
    }
    rows = pd.MultiIndex.from_product(levels.values(), names=levels).to_frame(index=False)
    rng = np.random.default_rng(0)
    labels = rows["position"] % 100
    predictions = labels.where(rng.random(row_count) < 0.6, rng.integers(100, size=row_count))
    return rows.assign(
        image=rows["position"].astype(str),
        shift=rows["stream"],
        severity=5,
        seed=0,
        label=labels,
        label_name=labels.astype(str),
        prediction=predictions,
        prediction_name=predictions.astype(str),
        entropy=rng.random(row_count),
        confidence=rng.random(row_count),
        seconds=0.01,
    )
