"""Compute constants while `torch.export` traces a module."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch

Result = TypeVar("Result")


def run_untraced(function: Callable[..., Result], *args: Any) -> Result:
    """Return `function(*args)`, computed with real tensors even during `torch.export`.

    Tracing creates fake tensors, which hold no values and must never enter a cache. It is
    thread-local, so another thread computes real ones, which become constants of the graph.
    """
    if not torch.compiler.is_exporting():
        return function(*args)
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(function, *args).result()
