"""Keep absolute paths, which reveal user and project names, out of what a run stores."""

import os
import re
from collections.abc import Iterable
from pathlib import PurePath
from typing import Any

import numpy as np

# The root and the directories of an absolute POSIX or Windows path, anywhere in a text.
DIRECTORIES = re.compile(
    r"""(?<![\w.~/\\)\]-])(?:[A-Za-z]:)?[/\\]+(?=\S)(?:[^/\\:\n]+[/\\]+(?=[^/\\:'"\s]))*"""
)


def strip_directories(value: Any, depth: int = 0) -> Any:
    """Shorten each absolute path in a string, or in the strings of a JSON value.

    Args:
        value: Such as "gda:prior=/home/me/prior", which becomes "gda:prior=prior".
        depth: The number of parent directories that each path keeps.
    """

    def keep_last_directories(match: re.Match[str]) -> str:
        directories = re.findall(r"[^/\\:]+[/\\]", match[0])
        return "".join(directories[-depth:]) if depth else ""

    if isinstance(value, dict):
        return {key: strip_directories(member, depth) for key, member in value.items()}
    if isinstance(value, list):
        return [strip_directories(member, depth) for member in value]
    return DIRECTORIES.sub(keep_last_directories, value) if isinstance(value, str) else value


def shorten_names(names: Iterable[str]) -> dict[str, str]:
    """Map each name to a form without absolute paths that no other name has."""
    names = set(names)
    short_names = {}
    for name in names:
        for depth in range(len(name) + 1):
            short_names[name] = strip_directories(name, depth)
            if short_names[name] not in {strip_directories(one, depth) for one in names - {name}}:
                break
    return short_names


def make_ids_relative(ids: np.ndarray) -> np.ndarray:
    """Shorten the image IDs that are absolute paths, to as few directories as tell them apart."""
    paths = {image_id: PurePath(image_id) for image_id in ids if os.path.isabs(image_id)}
    short_ids = list(ids)
    max_depth = max((len(path.parts) for path in paths.values()), default=0)
    for depth in range(1, max_depth):
        tails = {image_id: "/".join(path.parts[1:][-depth:]) for image_id, path in paths.items()}
        short_ids = [tails.get(image_id, image_id) for image_id in ids]
        if len(set(short_ids)) == len(set(ids)):
            break
    return np.array(short_ids)
