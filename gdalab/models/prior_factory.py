"""`load_prior`: a built-in prior, a downloaded one, or a user's own."""

import functools
import hashlib
import os
from pathlib import Path

import torch
from torch import Tensor

from gdalab.data.images import is_thumbnail
from gdalab.models.diffusers import DiffusersPrior
from gdalab.models.hub import wrap_load_errors
from gdalab.models.prior import Prior, TrainedPrior
from gdalab.models.prior_io import RECORD, WEIGHTS, read_unet
from gdalab.utils.device import Runtime
from gdalab.utils.errors import GdalabError, check_name, make_unknown_name_error

PACKAGED_PRIORS = ("photo", "restoration")
PRIORS = (*PACKAGED_PRIORS, "small", "auto", "adm256")
WEIGHTS_DIRECTORY = Path(__file__).parent / "weights"

PriorSource = Prior | str | os.PathLike[str]


@torch.inference_mode(False)  # inference tensors would refuse gradients later
def load_prior(
    source: str | os.PathLike[str] = "photo",
    *,
    device: str | torch.device | None = None,
    precision: str | None = None,
    pretrained: bool = True,
) -> Prior:
    """Load a diffusion prior, for a method's `prior` setting or to sample from.

    Args:
        source: "photo" is in the package, and so is "restoration", which also undoes blur, haze
            and other damage. "small" is a 140 MB download for thumbnails, and "adm256" a 2.1 GB
            one. "auto" is "small" for images of up to 64 px and "photo" for larger ones. It may
            also be a directory from `train_prior`, a diffusers model's id or directory, or an ADM
            checkpoint file.
        device: Where it runs. None takes GDALAB_DEVICE, or a GPU if there is one.
        precision: "fp32", "bf16" or "fp16". None takes the fastest that the device has.
        pretrained: False gives random weights to priors that would be downloaded.

    Returns:
        A frozen `Prior`.

    Example:
        >>> gda = gdalab.GDA(classifier, prior=gdalab.load_prior("photo"))
    """
    name = _to_name(source)
    runtime = Runtime.choose(device, precision)
    path = Path(name).expanduser()
    if not pretrained:
        check_name("prior", name, PRIORS)
    if name == "auto":
        return PriorBySize(runtime, pretrained)
    if name in PACKAGED_PRIORS:
        return TrainedPrior(name, read_unet(WEIGHTS_DIRECTORY / name), runtime)
    if name not in PRIORS:
        _check_source(name, path)
        if (path / RECORD).exists():
            unet = read_unet(path)
            # Runs record the name, so it must tell apart two priors that had the same directory.
            digest = hashlib.sha256((path / WEIGHTS).read_bytes()).hexdigest()[:12]
            return TrainedPrior(f"{path.resolve().name}-{digest}", unet, runtime)
    from gdalab.models.diffusers_loading import load_diffusers_model  # slow to import

    with wrap_load_errors(f"the prior {name}", "use the prior photo, which needs no download"):
        return DiffusersPrior(name, *load_diffusers_model(name, pretrained), runtime)


class PriorBySize(Prior):
    """`small` knows whole thumbnails, and `photo` is far faster. Each loads when first needed."""

    def __init__(self, runtime: Runtime, pretrained: bool) -> None:
        super().__init__("auto", runtime)
        self.pretrained = pretrained
        self.loaded: dict[str, Prior] = {}

    def predict(self, x_t: Tensor, t: Tensor) -> tuple[Tensor, Tensor | None]:
        return self._select_prior(x_t).predict(x_t, t)

    def features(self, x: Tensor) -> list[Tensor]:
        return self._select_prior(x).features(x)

    def memory_cost(self, x: Tensor) -> int:
        return self._select_prior(x).memory_cost(x)

    def _select_prior(self, x: Tensor) -> Prior:
        name = "small" if is_thumbnail(*x.shape[2:]) else "photo"
        if name not in self.loaded:
            self.loaded[name] = _load_shared_prior(name, self.runtime, self.pretrained)
        return self.loaded[name]


def resolve_prior(source: PriorSource, runtime: Runtime) -> Prior:
    """Return a method's `prior` setting as a Prior. Each loads once, until its files change."""
    if isinstance(source, Prior):
        if source.runtime.device != runtime.device:
            raise GdalabError(
                f"The prior is on {source.runtime.device} and the classifier on {runtime.device}. "
                "Load both with the same device."
            )
        return source
    name = _to_name(source)
    if name == "auto":
        return PriorBySize(runtime, pretrained=True)
    return _load_shared_prior(name, runtime, True, *_list_file_mtimes(name))


@functools.lru_cache(maxsize=3)
def _load_shared_prior(name: str, runtime: Runtime, pretrained: bool, *mtimes: object) -> Prior:
    return load_prior(
        name, device=runtime.device, precision=runtime.precision, pretrained=pretrained
    )


def _list_file_mtimes(name: str) -> list[tuple[Path, int]]:
    """Return the paths and modification times of a local prior's files."""
    if name in PRIORS:
        return []
    path = Path(name).expanduser().resolve()
    files = [path, *path.glob("*"), *path.glob("unet/*"), *path.glob("scheduler/*")]
    return [(file, file.stat().st_mtime_ns) for file in sorted(files) if file.is_file()]


def _to_name(source: object) -> str:
    """A Path object always means a path, even if its directory is called "photo"."""
    if not isinstance(source, str | os.PathLike):
        raise GdalabError(f"prior must be a name or a path, got {source!r}.")
    name = os.fspath(source)
    return f"./{name}" if name in PRIORS and not isinstance(source, str) else name


def _check_source(name: str, path: Path) -> None:
    """What is neither a name nor on disk must look like a model on the hub: OWNER/NAME."""
    if name and path.exists():
        return
    is_path = name.startswith(("/", ".", "~")) or name.endswith("/") or "\\" in name
    if is_path or name.count("/") > 1 or path.suffix in (".pt", ".pth", ".safetensors"):
        raise GdalabError(f"There is no prior at {name}.")
    if "/" not in name:
        raise make_unknown_name_error("prior or directory", name, PRIORS)
