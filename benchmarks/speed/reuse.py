"""The cost of deciding that a finished run can be reused."""

import tempfile
from collections.abc import Iterator
from functools import partial

import torch

import gdalab
from benchmarks.speed.harness import Config, format_overhead, format_timing, time_call
from gdalab.cli.bench import make_noisy_images

IMAGE_COUNT = 100


def measure_reuse(config: Config) -> Iterator[str]:
    """Compare repeating a finished run, which hashes its inputs, with the first run."""
    clip = config.load_classifier("clip-b32")
    labels = torch.arange(IMAGE_COUNT) % len(clip.classes)
    dataset = (make_noisy_images(IMAGE_COUNT, 32), labels)
    methods = ["classical", {"panda": lambda classifier: gdalab.Panda(classifier)}]
    corruptions = ["fog", "shot_noise", {"dim": lambda x, severity: x / severity}]
    with tempfile.TemporaryDirectory() as out:
        run_evaluation = partial(
            gdalab.evaluate, dataset, clip, methods, corruptions, out=out, progress=False
        )
        first = time_call(run_evaluation, repeats=1, warm_up=False)
        second = time_call(run_evaluation, repeats=1, warm_up=False)
    yield format_timing(f"a run of 3 methods on 3 x {IMAGE_COUNT} images", first)
    yield format_overhead("checking a finished run / running it", second, first.seconds, limit=0.02)
