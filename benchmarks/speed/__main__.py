"""Measure gdalab's speed and memory against plain implementations and targets."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from benchmarks.speed import methods, overheads, priors, reuse
from benchmarks.speed.harness import Config
from gdalab.cli.bench import describe_environment

# Each group takes a Config and yields printable rows.
GROUPS = {
    "startup": overheads.measure_startup,
    "figures": overheads.measure_figures,
    "corruptions": methods.measure_corruptions,
    "runner": overheads.measure_runner,
    "checking": reuse.measure_reuse,
    "reports": overheads.measure_reports,
    "scaling": methods.measure_scaling,
    "large": methods.measure_large_image,
    "prior": priors.compare_priors,
    "app": overheads.measure_app,
    "step": methods.measure_gda_step,
    "auto": methods.measure_auto,
    "dda": methods.measure_dda,
    "panda": methods.measure_panda,
    "gda": methods.measure_gda,
    "digits": priors.compare_priors_on_digits,
    "noise": priors.compare_priors_on_noise,
}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    add = parser.add_argument
    add("--only", type=parse_groups, default=list(GROUPS), metavar="A,B", help=", ".join(GROUPS))
    add("--random-weights", action="store_true", help="the same architectures, with no download")
    add(
        "--prior",
        default="photo",
        choices=["photo", "small", "adm256"],
        help="the prior of the gda-paper row and of its baseline",
    )
    add("--data", default="imagenet_report", help="ImageNet images, for the quality rows")
    add("--out", type=Path, metavar="DIR", help="save the accuracy runs here, and resume them")
    options = parser.parse_args(arguments)

    config = Config(
        pretrained=not options.random_weights,
        paper_prior=options.prior,
        data=options.data,
        output_directory=options.out,
    )
    print(describe_environment(config.pretrained), flush=True)
    for name in options.only:
        for row in GROUPS[name](config):
            print(row, flush=True)


def parse_groups(text: str) -> list[str]:
    names = [name.strip() for name in text.split(",")]
    for name in names:
        if name not in GROUPS:
            raise argparse.ArgumentTypeError(f"expected one of {', '.join(GROUPS)}, got {name!r}")
    return names


if __name__ == "__main__":
    main()
