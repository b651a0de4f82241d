"""`gdalab bench`: time each method on 32 px images, with CLIP B/32 (ResNet-50 for `bn`)."""

import functools
import time
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import gdalab
from gdalab.data.classes import CIFAR10_CLASSES
from gdalab.models.classifier import Classifier
from gdalab.registry import get_method_names
from gdalab.utils.device import Runtime

MAX_BATCH_SIZE = 20
# Slow methods are timed on smaller batches.
BATCH_SIZES = {"diffpure": 2, "cotta": 2, "svp": 8, "cvp": 8}
BATCH_SIZES |= dict.fromkeys(("gda-paper", "memo", "tpt", "tps", "zero", "dda"), 1)
STYLE_MODELS = {"gda": "clip-b32", "gda-paper": "clip-b16"}


def time_methods(specs: Sequence[str] | None, pretrained: bool) -> None:
    """Print the hardware, then each method's seconds per image.

    Args:
        specs: Method names with any settings, such as "gda:steps=5". None times every method
            except the NAME+panda combinations.
        pretrained: Whether to load trained weights. Random weights need no download.
    """
    specs = specs or [name for name in gdalab.METHODS if "+" not in name]
    names_by_spec = {spec: set(get_method_names(spec)) for spec in specs}
    print(describe_environment(pretrained), flush=True)

    @functools.cache
    def load_classifier(name: str) -> Classifier:
        classes = CIFAR10_CLASSES if name.startswith("clip") else None
        return gdalab.load_classifier(name, classes, pretrained=pretrained)

    load_prior = functools.cache(functools.partial(gdalab.load_prior, pretrained=pretrained))
    x = make_noisy_images(MAX_BATCH_SIZE, size=32)
    clip = load_classifier("clip-b32")
    clip(x)  # warm-up

    for spec, names in names_by_spec.items():
        settings: dict[str, Any] = {}
        if names & {"auto", "gda", "gda-paper", "unguided", "dda", "diffpure"}:
            settings["prior"] = load_prior("small")
        for name in names & STYLE_MODELS.keys():
            settings["style_model"] = load_classifier(STYLE_MODELS[name])
        if "auto" in names:
            settings["photographs"] = True  # it can't infer this from random weights
        if names & {"svp", "cvp"}:
            settings["clean"] = gdalab.load_dataset((x.cpu(), [0] * len(x)))
            settings["epochs"] = 1
        if names & {"eta", "sar", "deyo"}:
            settings["margin"] = 1.0  # filter out no image
        classifier = load_classifier("resnet50") if "bn" in names else clip
        method = gdalab.method(spec, classifier, **settings)
        batch = x[: min(BATCH_SIZES.get(name, MAX_BATCH_SIZE) for name in names)]
        seconds = _time_call(method, batch) / len(batch)
        print(f"{spec:16} {seconds:8.4f} s per image, batch size {len(batch)}", flush=True)


def describe_environment(pretrained: bool) -> str:
    """Return one line with the device, precision, torch version and kind of weights."""
    runtime = Runtime.choose()
    hardware = f"{runtime.device}, {torch.get_num_threads()} threads"
    if runtime.device.type == "cuda":
        hardware = torch.cuda.get_device_name(runtime.device)
    weights = "pretrained" if pretrained else "random"
    return f"{hardware}, {runtime.precision}, torch {torch.__version__}, {weights} weights"


def make_noisy_images(count: int, size: int) -> Tensor:
    """Return [count,3,size,size] on the default device, so noisy that no method skips an image."""
    x = gdalab.load_sample("espresso", size)
    images = [gdalab.corrupt(x, "gaussian_noise", 5, seed) for seed in range(count)]
    return torch.cat(images).to(Runtime.choose().device)


def _time_call(method: gdalab.Method, x: Tensor) -> float:
    # Copying the logits to the CPU waits for a GPU's queued work.
    if not x.is_cpu:
        method(x).logits.cpu()  # warm-up
    start = time.perf_counter()
    method(x).logits.cpu()
    return time.perf_counter() - start
