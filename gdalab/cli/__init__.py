"""The command line. Commands import torch only when they run, so `--help` is fast."""

import io
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from gdalab.cli.parser import make_parser
from gdalab.utils.errors import GdalabError


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a `gdalab` command.

    Args:
        arguments: The command and its options. Defaults to `sys.argv[1:]`.

    Returns:
        The exit status: 0 on success, 1 after an error and 130 after Ctrl-C.

    Raises:
        SystemExit: With status 2 if `arguments` can't be parsed, and 0 after `--help`.

    Example:
        >>> main(["adapt", "cat.jpg", "--method", "gda"])
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        # On Windows, redirected output has a legacy encoding that lacks most characters.
        sys.stdout.reconfigure(errors="backslashreplace")
    options = make_parser().parse_args(arguments)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _print_warning
            return options.run(options) or 0
    except (GdalabError, OSError) as error:
        print(f"gdalab: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("gdalab: interrupted. Completed results are saved.", file=sys.stderr)
        return 130


def _print_warning(message: Warning | str, *args: Any, **kwargs: Any) -> None:
    print(f"gdalab: {message}", file=sys.stderr)
