"""Device and precision selection, and mixed-precision execution of networks."""

import os
import re
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.torch_version import TorchVersion
from torch.utils.checkpoint import checkpoint

from gdalab.utils.cpu_kernels import FasterBackward
from gdalab.utils.errors import GdalabError, GdalabWarning, check_name, get_first_line
from gdalab.utils.modules import set_eval_mode

PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
MAX_GRADIENT_BATCH_SIZE = 64  # views or 32 px tiles per backward pass; bounds activation memory
# Before this version, MPS computes wrong BatchNorm gradients in channels-last (pytorch#175189).
MIN_TORCH_VERSION_FOR_MPS = "2.14.0"
Network = TypeVar("Network", bound=nn.Module)


@dataclass(frozen=True)
class Runtime:
    """The device and the precision that networks run with.

    Args:
        device: The torch device.
        precision: A key of PRECISIONS.
    """

    device: torch.device
    precision: str

    @classmethod
    def choose(
        cls, device: str | torch.device | None = None, precision: str | None = None
    ) -> "Runtime":
        """Select and validate a device and a precision.

        Args:
            device: None uses $GDALAB_DEVICE, or else the first of CUDA, MPS and CPU that is
                available and that the installed torch supports.
            precision: "fp32", "bf16" or "fp16". None uses $GDALAB_PRECISION, or else the fastest
                precision that the device supports natively.

        Returns:
            The runtime.
        """
        name = device or os.environ.get("GDALAB_DEVICE") or _detect_device()
        try:
            device = torch.empty(0, device=_resolve_local_gpu(name)).device
        except (RuntimeError, AssertionError) as error:
            raise GdalabError(f"Can't use device {name!r}: {get_first_line(error)}") from error
        if reason := _find_incompatibility(device):
            raise GdalabError(f"Can't use device {name!r}: {reason}")
        precision = precision or os.environ.get("GDALAB_PRECISION") or _detect_precision(device)
        check_name("precision", precision, PRECISIONS)
        return cls(device, precision)

    def get_training_runtime(self) -> "Runtime":
        """Return a runtime with fp32 in place of fp16, in which weight gradients underflow."""
        return replace(self, precision="fp32") if self.precision == "fp16" else self

    def freeze(self, network: Network, channels_last: bool = True) -> Network:
        """Prepare a network for inference, in place.

        Args:
            network: A network that gdalab owns, never the user's original.
            channels_last: Store convolution weights in the channels-last memory format.

        Returns:
            `network` in eval mode on this device, with frozen weights in this precision.
        """
        set_eval_mode(nn.Module.float(network).to(self.device))
        convolution_format = torch.channels_last if channels_last else torch.contiguous_format
        for name, parameter in network.named_parameters():
            parameter.requires_grad_(False)
            # Autocast would convert frozen weights again on every call. Norms stay in fp32.
            if parameter.ndim > 1 and name.endswith("weight"):
                memory_format = convolution_format if parameter.ndim == 4 else torch.preserve_format
                parameter.data = parameter.data.to(
                    PRECISIONS[self.precision], memory_format=memory_format
                )
        return network

    def run(
        self, network: Callable[..., Tensor], x: Tensor, *others: Tensor, recompute: bool = False
    ) -> Tensor:
        """Call a network under autocast.

        Args:
            network: A function from tensors to one tensor.
            x: Its first argument, the only one that may require a gradient.
            *others: Its remaining arguments.
            recompute: Use activation checkpointing, which saves memory in the backward pass.

        Returns:
            The output in fp32.
        """
        return self.run_many(lambda *inputs: [network(*inputs)], x, *others, recompute=recompute)[0]

    def run_many(
        self,
        network: Callable[..., list[Tensor]],
        x: Tensor,
        *others: Tensor,
        recompute: bool = False,
    ) -> list[Tensor]:
        """Like `run`, for a network that returns a list of tensors."""
        if recompute and x.requires_grad:
            return checkpoint(self.run_many, network, x, *others, use_reentrant=False)
        dtype = PRECISIONS[self.precision]
        needs_input_gradient = x.requires_grad and torch.is_grad_enabled()
        use_fast_backward = x.is_cpu and dtype == torch.bfloat16 and torch.is_grad_enabled()

        def compute_fp32_outputs(x: Tensor) -> list[Tensor]:
            return [output.float() for output in network(x, *others)]

        with (
            torch.autocast(self.device.type, dtype, dtype != torch.float32, cache_enabled=False),
            FasterBackward() if use_fast_backward else nullcontext(),
        ):
            if dtype == torch.float16 and needs_input_gradient:
                return _run_with_gradient_scaling(compute_fp32_outputs, x)
            return compute_fp32_outputs(x)

    def get_chunk_size(self, on_cpu: int) -> int:
        """Return the chunk size `on_cpu`, multiplied on CUDA by the GPU memory in units of 8 GB."""
        if self.device.type != "cuda":
            return on_cpu
        gigabytes = torch.cuda.get_device_properties(self.device).total_memory / 2**30
        return on_cpu * max(1, round(gigabytes / 8))


def is_out_of_memory(error: Exception) -> bool:
    """Detect an allocation failure. CPU and MPS raise a plain RuntimeError for it."""
    phrases = ("out of memory", "can't allocate memory", "not enough memory")
    has_phrase = any(phrase in str(error) for phrase in phrases)
    return isinstance(error, torch.OutOfMemoryError) or has_phrase


def _detect_device() -> str:
    if torch.cuda.is_available():
        name = "cuda"
    elif torch.backends.mps.is_available():
        name = "mps"
    else:
        return "cpu"
    if reason := _find_incompatibility(torch.device(_resolve_local_gpu(name))):
        warnings.warn(f"Using the CPU instead of {name}: {reason}", GdalabWarning, stacklevel=1)
        return "cpu"
    return name


def _find_incompatibility(device: torch.device) -> str | None:
    """Return why the installed torch can't run on `device`, or None if it can."""
    if device.type == "mps" and TorchVersion(torch.__version__) < MIN_TORCH_VERSION_FOR_MPS:
        return (
            f"torch {torch.__version__} computes wrong gradients on MPS. "
            f"Install torch {MIN_TORCH_VERSION_FOR_MPS} or newer."
        )
    if device.type == "cuda" and not _has_cuda_kernels(device):
        major, minor = torch.cuda.get_device_capability(device)
        return (
            f"torch {torch.__version__} has no kernels for this GPU (sm_{major}{minor}). "
            "Install a build that supports it from pytorch.org."
        )
    return None


def _has_cuda_kernels(device: torch.device) -> bool:
    """A binary (sm) runs on later minor versions, and PTX (compute) on all later versions."""
    targets = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    if not targets:  # a ROCm build
        return True
    capability = torch.cuda.get_device_capability(device)
    return any(
        (int(major), int(minor)) <= capability
        and (kind == "compute" or int(major) == capability[0])
        for kind, major, minor in targets
    )


def _resolve_local_gpu(name: str | torch.device) -> str | torch.device:
    """Under torchrun, map "cuda" to the GPU of this process's LOCAL_RANK."""
    if str(name) == "cuda" and "LOCAL_RANK" in os.environ and torch.cuda.device_count():
        return f"cuda:{int(os.environ['LOCAL_RANK']) % torch.cuda.device_count()}"
    return name


def _detect_precision(device: torch.device) -> str:
    """Emulated reduced precision is slower than fp32, so require hardware support."""
    if device.type == "cuda":
        major, _ = torch.cuda.get_device_capability(device)
        if major >= 8:
            return "bf16"
        return "fp16" if major == 7 else "fp32"
    return "bf16" if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported() else "fp32"


def _run_with_gradient_scaling(
    network: Callable[[Tensor], list[Tensor]], x: Tensor
) -> list[Tensor]:
    """Scale the gradient to a maximum of 1 inside `network`, because fp16 underflows at 6e-8."""
    scales = []

    def scale_gradient(gradient: Tensor) -> Tensor:
        scales.append(gradient.abs().amax().clamp_min(1e-30))
        return gradient / scales[-1]

    x = x.view_as(x)
    x.register_hook(lambda gradient: gradient * scales.pop())
    outputs = network(x)
    concatenated = torch.cat(
        [output.flatten() for output in outputs]
    )  # all outputs share one scale
    concatenated.register_hook(scale_gradient)
    parts = concatenated.split([output.numel() for output in outputs])
    return [part.view(output.shape) for part, output in zip(parts, outputs, strict=True)]
