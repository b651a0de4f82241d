"""The methods and corruptions: their speed against plain baselines, and how it scales."""

import importlib.util
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

import gdalab
from benchmarks.speed import plain
from benchmarks.speed.harness import (
    Config,
    Timing,
    format_overhead,
    format_speedup,
    format_timing,
    time_call,
)
from gdalab.cli.bench import make_noisy_images
from gdalab.models.preprocess import resize_image
from gdalab.utils.errors import DownloadError

PAPER_STEP_COUNT = 5


def measure_gda(config: Config) -> Iterator[str]:
    """Compare `auto`, `gda` and `gda-paper` with five steps of plain GDA."""
    resnet = config.load_classifier("resnet50")
    x = make_noisy_images(resnet.runtime.get_chunk_size(1), 224)

    def time_per_image(method: gdalab.Method, repeats: int) -> Timing:
        timing = time_call(partial(method, x), repeats, warm_up=x.is_cuda or repeats > 1)
        return timing.divide(len(x))

    auto = gdalab.method("auto", resnet, prior=config.load_prior("photo"), photographs=True)
    timings = {
        "auto": time_per_image(auto, repeats=3),
        "gda": time_per_image(config.build_gda(), repeats=3),
        "gda-paper": time_per_image(config.build_gda("gda-paper", config.paper_prior), repeats=1),
    }
    # The baseline runs last, because the process doesn't release the memory that it allocates.
    run_plain_step = partial(
        plain.run_gda_step,
        config.load_prior(config.paper_prior, "fp32"),
        config.load_classifier("clip-b16", "fp32"),
        config.load_classifier("resnet50", "fp32"),
        x[:1],
    )
    plain_step = time_call(run_plain_step, repeats=1, warm_up=x.is_cuda)
    yield format_timing("plain GDA, one step of five, 224 px", plain_step)
    plain_seconds = PAPER_STEP_COUNT * plain_step.seconds
    for name, timing in timings.items():
        target = 4 if name == "gda-paper" else 40
        yield format_speedup(f"{name}, 224 px, per image", timing, plain_seconds, target)


def measure_auto(config: Config) -> Iterator[str]:
    """Compare `auto` with `source`, on a damaged and on a clean photograph."""
    resnet = config.load_classifier("resnet50")
    source = gdalab.method("source", resnet)
    auto = gdalab.method("auto", resnet, photographs=True)
    clean = gdalab.load_sample("cat")
    for name, x, limit in (("damaged", gdalab.corrupt(clean, "snow"), 3), ("clean", clean, 1.2)):
        source_seconds = time_call(partial(source, x), repeats=10).seconds
        timing = time_call(partial(auto, x), repeats=10)
        yield format_overhead(f"auto / source, {name}, 224 px", timing, source_seconds, limit)


def measure_gda_step(config: Config) -> Iterator[str]:
    """Compare a guided step with its network passes alone."""
    x = make_noisy_images(1, 224)
    gda = config.build_gda(steps=20)
    runtime = gda.classifier.runtime
    steps = gda.run_sampler(x, inspect=False)
    t = torch.full((1,), 50, device=x.device)

    def run_backward(network: Callable[[Tensor], Tensor], batch_size: int) -> None:
        inputs = x.repeat(batch_size, 1, 1, 1).contiguous(memory_format=torch.channels_last)
        inputs.requires_grad_()
        torch.autograd.grad(network(inputs).sum(), inputs)

    def run_networks() -> None:
        gda.prior.predict(x, t)
        run_backward(partial(runtime.run, gda.classifier.encoder.network), gda.settings.views)
        run_backward(partial(runtime.run, gda.style_encoder.network), gda.settings.style_crops)
        run_backward(lambda inputs: gda.prior.features(inputs)[-1], 1)

    timing = time_call(lambda: next(steps))
    baseline = time_call(run_networks)
    yield format_overhead("a gda step / its network passes", timing, baseline.seconds, limit=1.15)


def measure_panda(config: Config) -> Iterator[str]:
    """Compare `panda` with `source`, and `tent+panda` with its plain baseline."""
    x = make_noisy_images(100, 32)
    clip = config.load_classifier("clip-b32")
    timing = time_call(partial(gdalab.method("panda", clip), x), repeats=5)
    baseline = time_call(partial(gdalab.method("source", clip), x), repeats=5)
    yield format_overhead("panda / source, batch of 100", timing, baseline.seconds, limit=1.12)

    timing = time_call(partial(gdalab.method("tent+panda", clip), x), repeats=1)
    run_plain_step = plain.make_tent_panda_step(config.load_classifier("clip-b32", "fp32"))
    baseline = time_call(partial(run_plain_step, x), repeats=1, warm_up=x.is_cuda)
    yield format_speedup("tent+panda, batch of 100", timing, baseline.seconds, target=3)


def measure_dda(config: Config) -> Iterator[str]:
    """Compare `dda` with its plain baseline."""
    x = make_noisy_images(16, 32)
    resnet = config.load_classifier("resnet50")
    dda = gdalab.method("dda", resnet, prior=config.load_prior("small"), steps=10)
    fp32_prior = config.load_prior("small", "fp32")
    fp32_resnet = config.load_classifier("resnet50", "fp32")
    run_plain_dda = partial(plain.run_dda, fp32_prior, fp32_resnet, x, steps=10)
    timing = time_call(partial(dda, x), repeats=1)
    baseline = time_call(run_plain_dda, repeats=1, warm_up=x.is_cuda)
    yield format_speedup("dda, 16 images of 32 px, 10 steps", timing, baseline.seconds, target=2)


def measure_corruptions(config: Config) -> Iterator[str]:
    """Time every corruption, against imagecorruptions-imaug if that is installed."""
    x = gdalab.load_sample("espresso")
    names = list(gdalab.CORRUPTIONS)
    try:
        gdalab.corrupt(x, "frost")
    except DownloadError:
        names.remove("frost")

    def time_all_corruptions(corrupt: Callable[[str, int], object]) -> Timing:
        def run_all() -> None:
            for name in names:
                for severity in range(1, 6):
                    corrupt(name, severity)

        return time_call(run_all)

    title = f"{len(names)} corruptions x 5 severities, 224 px"
    timing = time_all_corruptions(partial(gdalab.corrupt, x))
    if importlib.util.find_spec("imagecorruptions") is None:
        yield format_timing(title, timing)
        return
    library = importlib.import_module("imagecorruptions")
    pixels = np.array(gdalab.to_pil(x))
    baseline = time_all_corruptions(lambda name, severity: library.corrupt(pixels, severity, name))
    yield format_speedup(title, timing, baseline.seconds, target=2)


def measure_large_image(config: Config) -> Iterator[str]:
    """Time 12-megapixel images. Run this group alone, because memory is measured per process."""
    resnet = config.load_classifier("resnet50")
    for name in ("auto", "classical", "gda"):
        settings = {"style_model": config.load_classifier("clip-b32")} if name == "gda" else {}
        method = gdalab.method(name, resnet, **settings)
        for height, width in ((3000, 4000), (500, 24000)):
            x = resize_image(make_noisy_images(1, 224), height, width)
            timing = time_call(partial(method, x), repeats=1, warm_up=False)
            yield format_timing(f"{name}, {width}×{height}", timing)


def measure_scaling(config: Config) -> Iterator[str]:
    """Check that time is linear in the number of images, pixels and steps."""
    resnet = config.load_classifier("resnet50")
    prior = config.load_prior("photo")

    def time_unguided(image_count: int = 1, size: int = 224, steps: int = 4) -> Timing:
        method = gdalab.method("unguided", resnet, prior=prior, steps=steps)
        return time_call(partial(method, make_noisy_images(image_count, size)))

    baseline = time_unguided()
    timings = {
        "images": time_unguided(image_count=10),
        "pixels": time_unguided(size=708),
        "steps": time_unguided(steps=40),
    }
    for name, timing in timings.items():
        yield format_overhead(f"ten times the {name}", timing, baseline.seconds, limit=11)
