"""Image grids, and the functions that prepare images and captions for them."""

import math
import textwrap
from collections.abc import Mapping, Sequence

import torch
from matplotlib import colormaps
from matplotlib.figure import Figure
from torch import Tensor

from gdalab.data.images import MAX_WORKING_PIXELS, to_pil
from gdalab.gradcam import CamExplainer
from gdalab.models.classifier import Classifier, entropy
from gdalab.models.preprocess import limit_area, resize_image
from gdalab.plot.canvas import create_figure, escape_mathtext, hide_decorations

Images = Tensor | Sequence[Tensor]
CAPTION_WIDTH = 22  # characters per line
MAX_ROUNDING_ERROR = 0.02  # of a probability, in reduced precision


def image_grid(
    rows: Images | Mapping[str, Images],
    titles: Sequence[str] = (),
    captions: Mapping[str, Sequence[str]] | None = None,
    inches: float = 1.8,
    wrap: int | None = None,
) -> Figure:
    """Show images in one row, or in several named rows.

    Args:
        rows: A [B,3,H,W] batch or a list of images in [0,1], or a dict of these by row name.
        titles: The text above each image, starting at the top left.
        captions: Maps a row name to the text under each of its images. An unnamed row is "".
        inches: The width of each image in the figure.
        wrap: The number of images after which a row continues on the next line. None never wraps.

    Returns:
        The figure.

    Example:
        >>> plot.image_grid({"clean": x, "fog": gdalab.corrupt(x, "fog", 3)})
    """
    named_rows = rows if isinstance(rows, Mapping) else {"": rows}
    captions = captions or {}
    max_row_length = max(len(images) for images in named_rows.values())
    column_count = wrap or max_row_length
    row_count = len(named_rows) * math.ceil(max_row_length / column_count)
    text_line_count = sum(_count_max_lines(texts) for texts in [titles, *captions.values()])
    height = inches + (0.1 + 0.19 * text_line_count) / len(named_rows)

    figure, axes = create_figure(row_count, column_count, inches, height)
    hide_decorations(axes.flat)
    axes_by_row = axes.reshape(len(named_rows), -1)
    for row_axes, (name, images) in zip(axes_by_row, named_rows.items(), strict=True):
        for axis, image in zip(row_axes, images, strict=False):
            axis.imshow(to_pil(image))
        for axis, caption in zip(row_axes, captions.get(name, ()), strict=False):
            axis.set_xlabel(escape_mathtext(caption), fontsize=9)
        row_axes[0].set_ylabel(escape_mathtext(name))
    for axis, title in zip(axes.flat, titles, strict=False):
        axis.set_title(escape_mathtext(title), fontsize=10)
    return figure


def adaptation_figure(
    classifier: Classifier,
    stages: Mapping[str, Tensor],
    final_logits: Tensor | None = None,
    *,
    explainer: CamExplainer | None = None,
) -> Figure:
    """Show the stages of one image, each with its Grad-CAM, predicted class and entropy.

    Args:
        classifier: The classifier, from `load_classifier`.
        explainer: Computes the maps of `classifier`. Many figures are faster if they share one.
        stages: Maps each title to a [3,H,W] or [1,3,H,W] image. All are resized to the first.
        final_logits: The method's [1,K] logits, which replace the classifier's for the last stage.
            If that stage equals the first and its logits differ, the method adapted the model and
            not the image, so the stage gets no Grad-CAM.

    Returns:
        The figure.

    Example:
        >>> plot.adaptation_figure(classifier, {"original": x, "noisy": noisy})
    """
    images = [image.reshape(1, *image.shape[-3:]).cpu() for image in stages.values()]
    height, width = limit_area(images[0], MAX_WORKING_PIXELS).shape[2:]
    x = torch.cat([resize_image(image, height, width) for image in images])
    target_classes: list[int | None] = [None] * len(x)  # None selects the predicted class
    if final_logits is not None:
        target_classes[-1] = int(final_logits.argmax())
    logits, heatmaps = (explainer or CamExplainer(classifier))(x, target_classes)
    overlays = overlay(x, heatmaps)
    if final_logits is not None:
        probability_change = (logits[-1].softmax(-1) - final_logits.cpu().softmax(-1)).abs().max()
        if torch.equal(x[0], x[-1]) and probability_change > MAX_ROUNDING_ERROR:
            overlays[-1] = 1  # blank
        logits[-1:] = final_logits.cpu()
    rows = {"image": x, "Grad-CAM": overlays}
    titles = [textwrap.fill(name, CAPTION_WIDTH) for name in stages]
    return image_grid(rows, titles, {"Grad-CAM": prediction_captions(classifier, logits)})


def prediction_captions(classifier: Classifier, logits: Tensor) -> list[str]:
    """Format each prediction as a caption for `image_grid`.

    Args:
        classifier: The classifier, which provides the class names.
        logits: [B,K] logits.

    Returns:
        One string per image: the class name, then a line with its probability and the entropy.
    """
    confidences, class_indices = logits.softmax(1).max(1)
    entropies = entropy(logits).tolist()
    captions = []
    for index, confidence in enumerate(confidences.tolist()):
        class_name = wrap_caption(classifier.classes[int(class_indices[index])])
        captions.append(f"{class_name}\n{confidence:.0%}, entropy {entropies[index]:.2f}")
    return captions


def overlay(x: Tensor, heat: Tensor) -> Tensor:
    """Blend heatmaps over images, from blue for 0 to red for 1.

    Args:
        x: [B,3,H,W] images in [0,1].
        heat: [B,H,W] heatmaps in [0,1], such as `grad_cam` returns.

    Returns:
        [B,3,H,W] images on the CPU.
    """
    rgba = colormaps["turbo"](heat.cpu().numpy())
    colors = torch.from_numpy(rgba[..., :3]).movedim(-1, -3)
    return 0.55 * x.cpu() + 0.45 * colors.float()


def gradient_image(gradient: Tensor) -> Tensor:
    """Convert gradients to images, in which gray is 0.

    Each image spans ±3 times its own root mean square, so magnitudes are not comparable between
    images.

    Args:
        gradient: A [B,3,H,W] or [3,H,W] gradient.

    Returns:
        Images in [0,1], with the same shape.
    """
    rms = gradient.square().mean((-3, -2, -1), keepdim=True).sqrt().clamp_min(1e-20)
    return (0.5 + gradient / (6 * rms)).clamp(0, 1)


def attention_similarity(heat: Tensor, reference: Tensor) -> Tensor:
    """Compute the Pearson correlation between heatmaps.

    Args:
        heat: [B,H,W] heatmaps, such as `grad_cam` returns.
        reference: [B,H,W] heatmaps to compare with, or one [1,H,W] heatmap for all.

    Returns:
        [B] correlations in [-1,1].
    """
    centered_heat = heat - heat.mean((1, 2), keepdim=True)
    centered_reference = reference - reference.mean((1, 2), keepdim=True)
    return torch.cosine_similarity(centered_heat.flatten(1), centered_reference.flatten(1))


def wrap_caption(text: str) -> str:
    return textwrap.fill(text, CAPTION_WIDTH, max_lines=2, placeholder="…")


def _count_max_lines(texts: Sequence[str]) -> int:
    return max((text.count("\n") + 1 for text in texts), default=0)
