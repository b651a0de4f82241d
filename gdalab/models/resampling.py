"""Antialiased resampling with Pillow's kernels, as one matrix product for each image axis."""

import functools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from gdalab.utils.tracing import run_untraced

KERNELS = ("bilinear", "bicubic")
MAX_MATRIX_ELEMENTS = 2**22  # a larger matrix is applied in blocks along its nonzero band
BLOCK_SIDE = 128  # the geometric mean of a block's height and width
MAX_INTERMEDIATE_RATIO = 100  # between the intermediate image sizes of the two axis orders


@dataclass(frozen=True)
class AxisResize:
    """Resizes one axis from `input_size` to `resized_size`, and crops the result.

    Args:
        input_size: The number of input pixels.
        resized_size: The number of pixels after resizing.
        output_size: The number of resized pixels that the crop keeps.
        offset: The index of the first resized pixel that the crop keeps.
        kernel: One of KERNELS.
    """

    input_size: int
    resized_size: int
    output_size: int
    offset: int
    kernel: str

    def apply(self, x: Tensor, dim: int) -> Tensor:
        """Resize the rows (`dim` -2) or the columns (`dim` -1) of `x`."""
        if self.input_size * self.output_size <= MAX_MATRIX_ELEMENTS:
            return _multiply(run_untraced(_get_matrix, self, x.device), x, dim)
        scale = self.input_size / self.resized_size
        radius = 2 * max(scale, 1)
        block_size = math.ceil(BLOCK_SIDE / math.sqrt(scale))
        blocks = []
        for start in range(0, self.output_size, block_size):
            outputs = range(start, min(start + block_size, self.output_size))
            first = math.floor((outputs.start + self.offset) * scale - radius)
            last = math.ceil((outputs.stop + self.offset) * scale + radius)
            inputs = range(max(first, 0), min(last, self.input_size))
            matrix = self.compute_matrix(outputs, inputs).to(x.device)
            blocks.append(_multiply(matrix, x.narrow(dim, inputs.start, len(inputs)), dim))
        return torch.cat(blocks, dim)

    def compute_matrix(self, outputs: range, inputs: range) -> Tensor:
        """Return the weights [outputs,inputs]. `inputs` must cover the support of `outputs`."""
        scale = self.input_size / self.resized_size
        output_indices = torch.arange(outputs.start, outputs.stop, dtype=torch.float64)
        output_centers = (output_indices + self.offset + 0.5) * scale
        input_centers = torch.arange(inputs.start, inputs.stop, dtype=torch.float64) + 0.5
        distance = (input_centers - output_centers[:, None]).abs() / max(scale, 1)
        if self.kernel == "bilinear":
            weights = (1 - distance).clamp_min(0)
        else:  # Keys' cubic kernel with a = -0.5
            inner_weights = (1.5 * distance - 2.5) * distance**2 + 1
            outer_weights = -0.5 * (distance - 1) * (distance - 2) ** 2
            weights = torch.where(distance < 1, inner_weights, outer_weights * (distance < 2))
        return (weights / weights.sum(1, keepdim=True)).float()


def resample(x: Tensor, rows: AxisResize, columns: AxisResize, like_pillow: bool = False) -> Tensor:
    """Resize and crop both axes of a tensor.

    Args:
        x: A tensor [...,H,W].
        rows: The operation along H.
        columns: The operation along W.
        like_pillow: Whether to clamp each pass to [0,1] and, unless `x` requires a gradient, to
            round it to 8 bits. The rounding affects CLIP's results on CIFAR-10-C.

    Returns:
        A tensor [...,rows.output_size,columns.output_size].
    """
    passes = [(columns, -1), (rows, -2)]  # Pillow's order
    intermediate_size = rows.input_size * columns.output_size
    if intermediate_size > MAX_INTERMEDIATE_RATIO * rows.output_size * columns.input_size:
        passes.reverse()
    for axis, dim in passes:
        x = axis.apply(x, dim)
        if like_pillow:
            x = x.clamp(0, 1)
            if not x.requires_grad:
                x = x.mul_(255).add_(0.5001).floor_().div_(255)
    return x


def _multiply(matrix: Tensor, x: Tensor, dim: int) -> Tensor:
    return x @ matrix.T if dim == -1 else matrix @ x


@functools.lru_cache(maxsize=64)
@torch.inference_mode(False)  # a cached inference tensor would break later backward passes
def _get_matrix(axis: AxisResize, device: torch.device) -> Tensor:
    return axis.compute_matrix(range(axis.output_size), range(axis.input_size)).to(device)
