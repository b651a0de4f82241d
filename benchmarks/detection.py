"""Measure what `restore_images` does for an object detector.

    python -m benchmarks.detection

It saves COCO's mAP of DETR on coco_report, with and without restoring, as
gdalab/course/results/detection.csv. It resumes from runs/detection.
"""

import copy
import io
import json
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from tqdm.auto import tqdm
from transformers import AutoImageProcessor, AutoModelForObjectDetection

import gdalab
from gdalab.course.recorded import RESULTS
from gdalab.utils.io import get_data_directory

MODEL = "facebook/detr-resnet-50"
SIZE = {"shortest_edge": 480, "longest_edge": 800}  # about the images' own size
SHIFTS = ("clean", "gaussian_noise", "motion_blur", "fog")
SEVERITY = 3
BOOTSTRAP_COUNT = 300
DATA_DIRECTORY = get_data_directory() / "coco_report"
RUN_DIRECTORY = Path("runs/detection")


@torch.no_grad()
def detect_objects(truth: COCO, shift: str, restore: bool) -> list[dict[str, Any]]:
    """Return DETR's 100 boxes for each image, in COCO's result format."""
    processor = AutoImageProcessor.from_pretrained(MODEL, size=SIZE)
    model = AutoModelForObjectDetection.from_pretrained(MODEL)
    detections = []
    for image_id, entry in tqdm(truth.imgs.items(), shift):
        x = gdalab.load_image(DATA_DIRECTORY / "images" / entry["file_name"], size=None)
        if shift != "clean":
            x = gdalab.corrupt(x, shift, SEVERITY, jpeg=True)
        if restore:
            x = gdalab.restore_images(x)
        outputs = model(**processor(gdalab.to_pil(x), return_tensors="pt"))
        (found,) = processor.post_process_object_detection(outputs, 0, [x.shape[2:]])
        for label, score, box in zip(found["labels"], found["scores"], found["boxes"], strict=True):
            left, top, right, bottom = box.tolist()
            bbox = [left, top, right - left, bottom - top]
            detections.append(
                {
                    "image_id": image_id,
                    "category_id": int(label),
                    "score": float(score),
                    "bbox": bbox,
                }
            )
    return detections


def match_detections(truth: COCO, shift: str, restore: bool) -> COCOeval:
    """Load or compute the detections, and match them with the true boxes of each image."""
    path = RUN_DIRECTORY / f"{shift}-{'restored' if restore else 'input'}.json"
    if not path.exists():
        path.write_text(json.dumps(detect_objects(truth, shift, restore)))
    evaluation = COCOeval(truth, truth.loadRes(str(path)), "bbox")
    evaluation.params.areaRng = evaluation.params.areaRng[:1]  # objects of all sizes
    evaluation.params.maxDets = [100]
    evaluation.evaluate()
    return evaluation


def compute_map(evaluation: COCOeval, image_indices: np.ndarray) -> float:
    """Return the mAP in % over the images `image_indices`, which may repeat."""
    matches = np.array(evaluation.evalImgs).reshape(-1, len(image_indices))  # [classes, images]
    sample = copy.copy(evaluation)
    sample.evalImgs = matches[:, image_indices].flatten().tolist()
    sample.accumulate()
    precision = sample.eval["precision"]
    return 100 * precision[precision >= 0].mean()  # −1 marks a class without objects


def score_shift(truth: COCO, shift: str) -> dict[str, Any]:
    """Return one row of detection.csv, with a paired bootstrap interval over the images."""
    before, after = (match_detections(truth, shift, restore) for restore in (False, True))
    image_count = len(truth.imgs)
    samples = np.random.default_rng(0).integers(image_count, size=(BOOTSTRAP_COUNT, image_count))
    gains = [compute_map(after, sample) - compute_map(before, sample) for sample in samples]
    low, high = np.quantile(gains, [0.025, 0.975])
    map_before, map_after = (compute_map(one, np.arange(image_count)) for one in (before, after))
    return {
        "shift": shift,
        "n": image_count,
        "map": map_before,
        "gain": map_after - map_before,
        "gain_low": low,
        "gain_high": high,
    }


def main() -> None:
    RUN_DIRECTORY.mkdir(parents=True, exist_ok=True)
    with redirect_stdout(io.StringIO()):  # pycocotools prints at every step
        truth = COCO(DATA_DIRECTORY / "instances.json")
        scores = pd.DataFrame([score_shift(truth, shift) for shift in SHIFTS])
    scores.to_csv(RESULTS / "detection.csv", index=False, float_format="%.4g")
    print(scores.round(1).to_string(index=False))


if __name__ == "__main__":
    main()
