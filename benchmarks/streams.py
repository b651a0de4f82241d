"""Compare the online methods and `auto` on separate, continual, mixed and label-shifted streams.

    python -m benchmarks.streams

The classifier is a small BatchNorm network, trained here on 2,000 CIFAR-10 images. The script saves
gdalab/course/results/streams.csv, and resumes from runs/streams.
"""

from pathlib import Path
from typing import Any

import pandas as pd
import torch

import gdalab
from gdalab.course.digits import train_network
from gdalab.course.recorded import RESULTS

RUN_DIRECTORY = Path("runs/streams")
AUTO = "auto:clean=cifar10_train:prior=photo"
METHODS = ["tent", "roid", "cotta", "lame", {"auto": AUTO, "auto+tent": f"{AUTO}+tent"}]
CORRUPTIONS = ["gaussian_noise", "defocus_blur", "fog", "contrast", "pixelate"]
# Every setting has 3,200 predictions.
SETTINGS: dict[str, dict[str, Any]] = {
    "Separate": {"corruptions": CORRUPTIONS, "limit": 640},
    "Continual": {"corruptions": CORRUPTIONS, "limit": 640, "protocol": "continual"},
    "Mixed": {"corruptions": "mixed", "limit": 3200},
    "Label-shifted": {"corruptions": CORRUPTIONS, "limit": 640, "order": "dirichlet:0.1"},
}


def main() -> None:
    torch.manual_seed(0)
    train_set = gdalab.load_dataset("cifar10_train")
    network = train_network(train_set.images(), torch.tensor(train_set.labels))
    classifier = gdalab.load_classifier(network, train_set.classes)
    summaries = []
    for title, options in SETTINGS.items():
        rows = gdalab.evaluate(
            "cifar10", classifier, METHODS, batch_size=64, out=RUN_DIRECTORY / title, **options
        )
        summaries.append(gdalab.summarize(rows).assign(setting=title))
    columns = ["setting", "method", "n", "accuracy", "gain", "gain_low", "gain_high"]
    table = pd.concat(summaries)[columns]
    table.to_csv(RESULTS / "streams.csv", index=False, float_format="%.4g")
    print(table.round(1).to_string(index=False))


if __name__ == "__main__":
    main()
