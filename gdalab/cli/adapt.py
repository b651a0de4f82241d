"""Adapt image files and save the images, for `gdalab adapt` and `gdalab demo`."""

import io
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import gdalab
from gdalab.base import Method, Output
from gdalab.cli.files import find_input_files
from gdalab.cli.results import FileResult, format_prediction
from gdalab.data.dataset import hash_pixels
from gdalab.data.images import MAX_WORKING_PIXELS, load_pil_image
from gdalab.evaluation.plan import make_batches
from gdalab.gradcam import CamExplainer
from gdalab.models.classifier import Classifier
from gdalab.plot.canvas import figure_to_png
from gdalab.plot.images import adaptation_figure
from gdalab.utils.errors import GdalabError, ImageError
from gdalab.utils.io import write_new_files

BATCH_SIZE = 100
MAX_PER_IMAGE_BATCH_SIZE = 20  # for methods that adapt each image independently
MAX_STEM_LENGTH = 60
DEMO_FIGURE_SCALE, DEMO_DPI = 1.3, 160
IMAGE_SUFFIX = "-adapted.png"
FIGURE_SUFFIX = "-figure.png"


def adapt_sample(output_directory: Path) -> None:
    """Corrupt a bundled photograph, adapt it with GDA, and print the predictions.

    Args:
        output_directory: Where the figure is saved.
    """
    classifier = gdalab.load_classifier("resnet50")
    original = gdalab.load_sample("espresso")
    shifted = gdalab.corrupt(original, "gaussian_noise", severity=5)
    output = gdalab.GDA(classifier)(shifted)
    stages = {"original": original, "Gaussian noise": shifted, "adapted by GDA": output.images}
    figure = adaptation_figure(classifier, stages, output.logits)
    figure.set_size_inches(DEMO_FIGURE_SCALE * figure.get_size_inches())
    (path,) = write_new_files(output_directory, "demo", {".png": figure_to_png(figure, DEMO_DPI)})
    for name, logits in (
        ("original", classifier(original)),
        ("shifted", classifier(shifted)),
        ("adapted", output.logits),
    ):
        print(f"{name:9} {format_prediction(_make_prediction(classifier, logits[0]))}")
    print(f"Saved {path}")


def list_files_to_adapt(arguments: Sequence[str], output_directory: Path) -> list[str]:
    """Find the input files.

    Args:
        arguments: Files, directories and patterns.
        output_directory: Images that gdalab saved here are excluded, unless an argument names them.

    Returns:
        The files, in the order of `arguments`.
    """
    output_directory = output_directory.expanduser().resolve()
    files = []
    for file, _ in find_input_files(arguments):
        is_output_file = (
            file.endswith((IMAGE_SUFFIX, FIGURE_SUFFIX))
            and Path(file).parent.resolve() == output_directory
        )
        if file in arguments or not is_output_file:
            files.append(file)
    if not files:
        raise GdalabError(f"There are no images in {', '.join(arguments)}, apart from outputs.")
    return files


def adapt_files(
    files: Sequence[str],
    classifier: Classifier,
    method: Method,
    size: int | None,
    output_directory: Path | None,
    save_figures: bool,
    completed_files: Collection[str] = (),
) -> Iterator[FileResult]:
    """Adapt and classify image files.

    Args:
        files: The image files.
        classifier: Gives the predictions before adaptation.
        method: The adaptation method.
        size: The image size in pixels, or None for the classifier's resize and crop.
        output_directory: Where the adapted images are saved, or None to save nothing.
        save_figures: Whether to save a figure next to each adapted image.
        completed_files: Files whose results are stored. They are adapted again only where a
            missing result depends on them.

    Yields:
        One result per other file, in order. An unreadable file's has only "file" and "error".
    """
    batch_size = BATCH_SIZE
    if method.get_scope() == "image":
        batch_size = min(method.images_per_save, MAX_PER_IMAGE_BATCH_SIZE)
    remaining_files = set(files).difference(completed_files)
    has_figures = save_figures and output_directory is not None
    explainer = _CachingExplainer(classifier) if has_figures else None

    for start in range(0, len(files), batch_size):
        results: list[FileResult] = [{"file": file} for file in files[start : start + batch_size]]
        queue = deque(result for result in results if result["file"] in remaining_files)
        needs_replay = method.get_scope() == "stream" and bool(remaining_files)
        if not (queue or needs_replay):
            continue
        for result_indices, x in make_batches(method, _read_images(results, classifier, size)):
            source_logits = explainer.classify(x) if explainer else classifier(x)
            output = method(x)
            for index, result_index in enumerate(result_indices):
                result = results[result_index]
                if result["file"] not in remaining_files:
                    continue
                result["before"] = _make_prediction(classifier, source_logits[index])
                result["after"] = _make_prediction(classifier, output.logits[index])
                if output.left_alone is not None:
                    result["left_alone"] = bool(output.left_alone[index])
                    result["reason"] = output.reasons[index]
                if output_directory is not None:
                    result |= _save_images(
                        output_directory, result["file"], x, output, index, explainer
                    )
                # Yield at once, so that an interruption leaves no image without its row.
                while queue and ("after" in queue[0] or "error" in queue[0]):
                    yield queue.popleft()
        yield from queue


class _CachingExplainer(CamExplainer):
    """Runs the network once for each distinct image and target of a batch."""

    def __init__(self, classifier: Classifier) -> None:
        super().__init__(classifier)
        self.classifier = classifier
        self.cache: dict[tuple[str, int | None], tuple[Tensor, Tensor]] = {}

    def __call__(self, x: Tensor, targets: Sequence[int | None]) -> tuple[Tensor, Tensor]:
        pairs = []
        for image, target in zip(x.cpu().split(1), targets, strict=True):
            digest = hash_pixels(image)
            if (digest, target) not in self.cache:
                logits, heatmap = super().__call__(image, [target])
                self.cache[digest, target] = logits, heatmap
                if target is None:
                    self.cache[digest, int(logits.argmax())] = logits, heatmap
            pairs.append(self.cache[digest, target])
        all_logits, heatmaps = zip(*pairs, strict=True)
        return torch.cat(all_logits), torch.cat(heatmaps)

    def classify(self, x: Tensor) -> Tensor:
        """Start a new batch, and return its logits from the passes that its figures need."""
        self.cache.clear()
        if x.shape[2:].numel() > MAX_WORKING_PIXELS:  # a figure explains a smaller copy
            return self.classifier(x)
        return self(x, [None] * len(x))[0]


def _read_images(
    results: list[FileResult], classifier: Classifier, size: int | None
) -> Iterator[tuple[int, Tensor]]:
    """Yield (index, image) for each readable file, and set "error" in the other results."""
    for index, result in enumerate(results):
        try:
            image = load_pil_image(result["file"])
            if size is None:
                yield index, classifier.encoder.preprocess.frame_image(image)
            else:
                yield index, gdalab.load_image(image, size)
        except ImageError as error:
            result["error"] = str(error)


def _make_prediction(classifier: Classifier, logits: Tensor) -> dict[str, Any]:
    index = int(logits.argmax())
    return {
        "label": classifier.classes[index],
        "index": index,
        "confidence": round(float(logits.softmax(0)[index]), 4),
        "entropy": round(float(gdalab.entropy(logits)), 4),
    }


def _save_images(
    directory: Path,
    file: str,
    x: Tensor,
    output: Output,
    index: int,
    explainer: _CachingExplainer | None,
) -> dict[str, str]:
    """Save image `index` of `output` and, given an `explainer`, its figure. Return their paths."""
    buffer = io.BytesIO()
    gdalab.to_pil(output.images[index]).save(buffer, "PNG")
    contents = {IMAGE_SUFFIX: buffer.getvalue()}
    if explainer:
        stages = {"input": x[index]}
        for name, images in output.stages.items():
            # A stage that only other images of the batch needed repeats the input.
            if not torch.equal(images[index].cpu(), x[index].cpu()):
                stages[name] = images[index]
        stages["adapted"] = output.images[index]
        logits = output.logits[index, None]
        figure = adaptation_figure(explainer.classifier, stages, logits, explainer=explainer)
        contents[FIGURE_SUFFIX] = figure_to_png(figure)
    paths = write_new_files(directory, Path(file).stem[:MAX_STEM_LENGTH], contents)
    return dict(zip(("adapted", "figure"), map(str, paths), strict=False))
