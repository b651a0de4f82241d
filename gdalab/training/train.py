"""`train_prior`: read the images, train with checkpoints, and write the prior directory."""

import hashlib
import os
import pickle
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock, Timeout
from PIL import Image
from tqdm.auto import tqdm

from gdalab.base import check_boolean
from gdalab.data.catalog import ImageData, read_pil_images
from gdalab.data.images import STANDARD_SIZE
from gdalab.models.prior import Prior, TrainedPrior
from gdalab.models.prior_factory import PriorSource, load_prior
from gdalab.models.prior_io import (
    RECORD,
    WEIGHTS,
    PriorRecord,
    read_record,
    write_record,
    write_unet,
)
from gdalab.models.unet import WIDTHS, UNet
from gdalab.training.data import BatchRandom, CropSampler, get_median_side
from gdalab.training.optim import compute_lr
from gdalab.training.preview import show_preview
from gdalab.training.trainer import Trainer
from gdalab.utils.device import Runtime
from gdalab.utils.errors import GdalabError, check_integer, check_number
from gdalab.utils.io import atomic_write, make_writable_directory
from gdalab.utils.random import seed_global_rngs

CHECKPOINT, PREVIEW = "checkpoint.pt", "preview.png"
CHECKPOINT_SECONDS = 15
LOG_STEPS = 20  # reading the loss makes the host wait for the GPU
MAX_STEPS, MAX_SIZE, MAX_BATCH_SIZE, MAX_CROP_SIZE = 10_000_000, 4096, 4096, 512
BATCH_SIZE, THUMBNAIL_BATCH_SIZE = 16, 32
THUMBNAIL_SIDE, THUMBNAIL_PERIOD = 32, 8  # with `augment`, every eighth batch is of thumbnails
DEGRADATION_STD = 0.3
FINE_TUNING_LR_FACTOR = 0.4
MIN_IMAGE_COUNT = 10
IMAGES_PER_HELD_OUT, MIN_HELD_OUT, MAX_HELD_OUT = 20, 2, 6


def train_prior(
    data: ImageData,
    out: str | os.PathLike[str],
    *,
    steps: int = 2000,
    seed: int = 0,
    size: int = STANDARD_SIZE,
    augment: bool = False,
    init: PriorSource | None = None,
    perceptual_weight: float = 0,
    degrade: bool = False,
    batch_size: int | None = None,
    crop_size: int = 64,
    preview: bool = False,
    device: str | torch.device | None = None,
    precision: str | None = None,
    progress: bool = True,
) -> Prior:
    """Train a diffusion prior on clean images. The same call resumes an interrupted run.

    Args:
        data: A directory, a batch, a list of paths or images, or a dataset, with or without labels.
        out: The directory to write. One that holds another prior is refused.
        steps: The number of optimizer steps.
        seed: Seeds the initial weights, the crops and the noise.
        size: Larger images are reduced to this shorter side. Use the size that you adapt at.
        augment: Zoom, mirror and recolor the crops. It suits photographs, but not digits or text.
        init: The prior whose weights training starts from, such as "photo". None is random.
        perceptual_weight: The weight of a loss on pretrained features, which keeps the detail
            that classifiers read. 0 switches it off; other values download the features.
        degrade: Also learn to undo synthetic blur, noise, compression, exposure, haze, occlusion
            and warps.
        batch_size: Crops per step. None is 16, or 32 for crops of up to 32 px.
        crop_size: The side of a crop in pixels. Smaller images are used whole.
        preview: Also write preview.png, which shows some of your images noisy and denoised.
            A notebook displays it either way.
        device: Where to train. None takes a GPU if there is one.
        precision: "fp32", "bf16" or "fp16". None takes the fastest that the device has.
        progress: Show a progress bar.

    Returns:
        The trained prior, as `load_prior(out)` returns it.

    Example:
        >>> prior = gdalab.train_prior("clean/", "prior/", init="photo", perceptual_weight=6)
    """
    check_integer("steps", steps, high=MAX_STEPS)
    check_integer("seed", seed, low=0, high=2**63)
    check_integer("size", size, low=8, high=MAX_SIZE)
    check_integer("crop_size", crop_size, low=8, high=MAX_CROP_SIZE)
    check_number("perceptual_weight", perceptual_weight)
    if batch_size is not None:
        check_integer("batch_size", batch_size, high=MAX_BATCH_SIZE)
    for name, value in {"augment": augment, "degrade": degrade, "preview": preview}.items():
        check_boolean(name, value)
    runtime = Runtime.choose(device, precision)
    initial_prior = None if init is None else _load_initial_prior(init)
    settings: dict[str, Any] = {
        "steps": int(steps),
        "seed": int(seed),
        "size": int(size),
        "augment": bool(augment),
        "init": initial_prior.name if initial_prior else None,
        "perceptual_weight": float(perceptual_weight),
        "degrade": bool(degrade),
        "batch_size": batch_size and int(batch_size),
        "crop_size": int(crop_size),
    }

    directory = make_writable_directory(out)
    crop_count = steps * (batch_size or THUMBNAIL_BATCH_SIZE)
    images = read_pil_images(
        data, size, MIN_IMAGE_COUNT, crop_count, seed, directory / PREVIEW, progress
    )
    held_out_count = int(np.clip(len(images) // IMAGES_PER_HELD_OUT, MIN_HELD_OUT, MAX_HELD_OUT))
    settings |= {"images": len(images), "pixels": _hash_images(images)}
    network = {
        "widths": initial_prior.unet.widths if initial_prior else list(WIDTHS),
        "use_context": True,
        "degradation_std": DEGRADATION_STD if settings["degrade"] else 0,
    }
    with (
        _lock_directory(directory, PriorRecord(network, settings)) as record,
        torch.inference_mode(False),
        torch.enable_grad(),
    ):
        if not (directory / WEIGHTS).exists():
            unet = _create_unet(record, initial_prior)
            trainer = Trainer(unet, perceptual_weight, runtime.get_training_runtime())
            _run_steps(trainer, images[held_out_count:], settings, directory / CHECKPOINT, progress)
            write_unet(directory, unet)
        (directory / CHECKPOINT).unlink(missing_ok=True)
        prior = load_prior(directory, device=runtime.device, precision=runtime.precision)
        preview_path = directory / PREVIEW if preview else None
        show_preview(prior, images[:held_out_count], preview_path, progress)
    return prior


def _load_initial_prior(init: PriorSource) -> TrainedPrior:
    prior = init if isinstance(init, Prior) else load_prior(init, device="cpu", precision="fp32")
    if not isinstance(prior, TrainedPrior):
        raise GdalabError(
            f"init must be photo, restoration or a prior from train_prior, got {prior.name}."
        )
    return prior


def _create_unet(record: PriorRecord, initial_prior: TrainedPrior | None) -> UNet:
    with seed_global_rngs(record.training["seed"]):
        unet = UNet(**record.network)
    if initial_prior is None:
        torch.nn.init.zeros_(unet.upsample[-1].get_parameter("weight"))
    else:
        # A prior of format 1 has no context weights, and zeros leave its output unchanged.
        unet.load_state_dict(initial_prior.unet.state_dict(), strict=False)
    return unet


def _run_steps(
    trainer: Trainer,
    images: Sequence[Image.Image],
    settings: dict[str, Any],
    checkpoint: Path,
    progress: bool,
) -> None:
    if checkpoint.exists():
        _load_checkpoint(trainer, checkpoint)
    device, step_count = trainer.runtime.device, settings["steps"]
    sampler = CropSampler(images, device)
    side = min(settings["crop_size"], get_median_side(images))
    default_batch_size = BATCH_SIZE if side > THUMBNAIL_SIDE else THUMBNAIL_BATCH_SIZE
    batch_size = settings["batch_size"] or default_batch_size
    lr_factor = FINE_TUNING_LR_FACTOR if settings["init"] else 1

    checkpoint_time = time.monotonic()
    steps = range(trainer.step_count, step_count)
    bar = tqdm(steps, "training", step_count, initial=steps.start, disable=not progress)
    for step in bar:
        random = BatchRandom(settings["seed"], step, device)  # a resumed run draws the same
        use_thumbnails = settings["augment"] and (step + 1) % THUMBNAIL_PERIOD == 0
        step_side = min(side, THUMBNAIL_SIDE) if use_thumbnails else side
        x = sampler.sample(batch_size, step_side, settings["augment"], random)
        loss = trainer.step(x, lr_factor * compute_lr(step, step_count), random)

        is_checkpoint_due = time.monotonic() - checkpoint_time > CHECKPOINT_SECONDS
        if is_checkpoint_due or step % LOG_STEPS == 0 or step == step_count - 1:
            if not loss.isfinite():
                raise GdalabError("Training diverged. Try another seed, in another directory.")
            bar.set_postfix_str(f"loss {loss:.3f}", refresh=False)
        if is_checkpoint_due:
            with atomic_write(checkpoint) as temporary_path, temporary_path.open("wb") as file:
                torch.save(trainer.state_dict(), file)
            checkpoint_time = time.monotonic()


def _load_checkpoint(trainer: Trainer, checkpoint: Path) -> None:
    try:
        trainer.load_state_dict(torch.load(checkpoint, "cpu", weights_only=True))
    except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, OSError) as error:
        raise GdalabError(f"{checkpoint} is damaged. Delete it to start again.") from error


@contextmanager
def _lock_directory(directory: Path, record: PriorRecord) -> Iterator[PriorRecord]:
    """Lock a directory that is new or holds this same run, and yield its stored record."""
    try:
        lock = FileLock(directory / ".lock").acquire(timeout=0)
    except Timeout:
        raise GdalabError(f"Another run is training in {directory}.") from None
    with lock:
        if not (directory / RECORD).exists():
            for name in (WEIGHTS, CHECKPOINT, PREVIEW):
                if (directory / name).exists():
                    raise GdalabError(
                        f"{directory} holds another {name}. Choose another directory."
                    )
            write_record(directory, record)
        stored = read_record(directory)
        for name, value in record.training.items():
            stored_value = stored.training.get(name)
            if stored_value != value:
                is_data = name in ("images", "pixels")
                difference = "on other images" if is_data else f"with {name}={stored_value}"
                raise GdalabError(
                    f"{directory} holds a prior trained {difference}. "
                    "Repeat that run's command, or choose another directory."
                )
        yield stored


def _hash_images(images: Sequence[Image.Image]) -> str:
    digest = hashlib.sha256()
    for image in images:
        digest.update(repr(image.size).encode() + image.tobytes())
    return digest.hexdigest()[:16]
