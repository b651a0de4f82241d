"""The options of every command."""

import argparse
from argparse import ArgumentParser
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

import gdalab
from gdalab.cli import commands
from gdalab.utils.text import split_names

INPUT_HELP = "image files, directories to search, or patterns such as photos/*.jpg"


class _OneLineErrorParser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see {self.prog} --help)\n")


def make_parser() -> ArgumentParser:
    """Build the argument parser.

    Returns:
        A parser whose results have `run`, the function that executes the chosen command.
    """
    parser = _OneLineErrorParser(
        prog="gdalab", description="Learn, use and judge test-time adaptation."
    )
    parser.add_argument("--version", action="version", version=gdalab.__version__)
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, run, add_options in (
        ("demo", commands.run_demo, _add_output_option),
        ("adapt", commands.run_adapt, _add_adapt_options),
        ("restore", commands.run_restore, _add_restore_options),
        ("evaluate", commands.run_evaluate, _add_evaluate_options),
        ("report", commands.run_report, _add_report_options),
        ("train-prior", commands.run_train_prior, _add_train_prior_options),
        ("lab", commands.run_lab, _add_lab_options),
        ("bench", commands.run_bench, _add_bench_options),
    ):
        subparser = subparsers.add_parser(name, help=run.__doc__, description=run.__doc__)
        subparser.set_defaults(run=run)
        add_options(subparser)
    return parser


def _add_output_option(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("gdalab-output"),
        metavar="DIR",
        help="the output directory (default: %(default)s)",
    )


def _add_adapt_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("files", nargs="+", metavar="PATH", help=INPUT_HELP)
    add("--method", default="auto", help="a name, with any settings: gda:steps=5 (default: auto)")
    add("--seed", type=int, default=0, help="default: 0")
    add("--json", action="store_true", help="print a JSON list, one object per file")
    add("--csv", type=Path, metavar="FILE", help="write a row for each image; repeat to resume")
    add("--no-pictures", dest="save_images", action="store_false", help="save no images or figures")
    add("--no-figures", dest="save_figures", action="store_false", help="save only adapted images")
    _add_output_option(parser)
    _add_classifier_options(parser)


def _add_restore_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("files", nargs="+", metavar="PATH", help=INPUT_HELP)
    add("--out", type=Path, required=True, metavar="DIR", help="the output directory")
    add(
        "--prior",
        default="restoration",
        help="a name, or a directory from train-prior --degrade (default: %(default)s)",
    )
    _add_runtime_options(add)


def _add_runtime_options(add: Callable[..., object]) -> None:
    add("--device", help="cpu, cuda or mps (default: the fastest)")
    add("--precision", choices=["fp32", "bf16", "fp16"])


def _add_evaluate_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--data", required=True, metavar="NAME_OR_PATH", help="a labeled data set")
    add("--out", type=Path, required=True, metavar="DIR", help="the run directory")
    add(
        "--methods",
        type=split_names,
        default=["auto"],
        metavar="A,B",
        help="A+B runs A before B; source always runs too (default: auto)",
    )
    add(
        "--corruptions",
        type=split_names,
        default=["none"],
        metavar="all|mixed|none|A,B",
        help="also functions of an --import file (default: none)",
    )
    add("--severity", type=_parse_ints, default=[5], metavar="N[,N]", help="1 to 5 (default: 5)")
    add("--seed", type=_parse_ints, default=[0], metavar="N[,N]", help="default: 0")
    add(
        "--protocol",
        choices=["reset", "continual"],
        default="reset",
        help="continual never resets online methods between corruptions",
    )
    add(
        "--examples",
        action=argparse.BooleanOptionalAction,
        help="save a few of the images in DIR, for the report; --no-examples removes them",
    )
    add("--limit", type=int, metavar="N", help="the maximum number of images per stream")
    add("--batch-size", type=int, default=100, metavar="B", help="default: 100")
    add(
        "--order",
        default="shuffled",
        metavar="shuffled|class|dirichlet:ALPHA",
        help="class sorts each stream by label; a smaller ALPHA gives longer runs of one class",
    )
    add("--class-map", metavar="JSON", help="a file that maps class names to ImageNet indices")
    add("--no-jpeg", dest="jpeg", action="store_false", help="skip ImageNet-C's final JPEG pass")
    add("--download", action="store_true", help="allow a download of several GB")
    _add_classifier_options(parser)


def _add_classifier_options(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("classifier options").add_argument
    add(
        "--classifier",
        default="resnet50",
        help="resnet50 (default), convnext-t, swin-t, clip-b32, clip-b16, siglip-b16, a timm name, "
        "hf:REPOSITORY, or FILE.py:NAME for a function that builds your module",
    )
    add("--weights", type=Path, metavar="FILE", help="a checkpoint for your module")
    add("--classes", metavar="A,B", help="the class names, or a text file with one on each line")
    add("--transform", metavar="FILE.py:NAME", help="your test-time transform")
    add(
        "--size",
        type=int,
        help="your module's input size in pixels; for other classifiers, the image size",
    )
    add("--crop", type=float, help="the fraction of the shorter side that is kept, such as 0.875")
    add("--mean", type=_parse_floats, metavar="R,G,B", help="subtracted from pixels in [0,1]")
    add("--std", type=_parse_floats, metavar="R,G,B", help="the divisor, applied after --mean")
    add("--logits", metavar="KEY", help="the key or index of the logits among several outputs")
    _add_runtime_options(add)
    add(
        "--import",
        dest="imports",
        action="append",
        default=[],
        metavar="FILE.py",
        help="import this file first, for your own methods and shifts",
    )


def _add_report_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("run_directory", type=Path, metavar="RUN", help="the --out directory of gdalab evaluate")
    add("--out", type=Path, metavar="FILE", help="default: RUN/report.html")


def _add_train_prior_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("data", metavar="DATA", help="a directory of images, an .npz or a data set's name")
    add("--out", type=Path, required=True, metavar="DIR", help="load it with prior=DIR")
    add("--steps", type=int, default=2000, metavar="N", help="default: %(default)s")
    add("--seed", type=int, default=0, help="default: 0")
    add("--size", type=int, default=224, help="larger images are reduced to it (default: 224)")
    add("--augment", action="store_true", help="zoom, flip and recolor; for photographs")
    add("--init", metavar="PRIOR", help="start from this prior's weights, such as photo")
    add(
        "--perceptual-weight",
        type=float,
        default=0,
        metavar="W",
        help="the weight of a loss on pretrained features; 3 suits photographs (default: 0)",
    )
    add("--preview", action="store_true", help="write preview.png, which shows your images")
    add("--degrade", action="store_true", help="also learn to undo blur, haze, JPEG and more")
    add("--batch-size", type=int, metavar="N", help="default: 16, or 32 for crops up to 32 px")
    add("--crop-size", type=int, default=64, metavar="PX", help="default: %(default)s")


def _add_lab_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--dir",
        type=Path,
        default=Path("gdalab-notebooks"),
        help="the directory for your copies of the notebooks (default: %(default)s)",
    )
    add("jupyter_options", nargs="*", metavar="-- OPTION", help="passed to JupyterLab")


def _add_bench_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--methods", type=split_names, metavar="A,B", help="names, with any settings (default: all)"
    )
    add("--random-weights", action="store_true", help="the same architectures, with no download")


def _parse_ints(text: str) -> list[int]:
    try:
        return [int(item) for item in split_names(text)]
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"expected integers, got {text!r}") from error


def _parse_floats(text: str) -> list[float]:
    try:
        return [float(item) for item in split_names(text)]
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"expected numbers, got {text!r}") from error
