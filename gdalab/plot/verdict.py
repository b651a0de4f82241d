"""The report's sentences: what each method is, and what a run shows about it."""

import functools
import inspect
import re
from typing import Any

import pandas as pd

from gdalab.evaluation.intervals import format_interval
from gdalab.registry import METHODS

MIN_IMAGE_COUNT = 30  # below this, the verdict notes the small sample
# What a reader must know to compare a method's gain with those of others.
CAVEATS = {
    "auto": (
        "auto's restoration network trained on degradations like ImageNet-C's, so its gains on "
        "those corruptions are not comparable with those of methods that never saw them."
    ),
}


def describe_method(name: str) -> str:
    """Describe the method `name`, such as "classical+tent:rate=0.1", from its docstring."""
    members = _split_chain(name)
    if len(members) == 1:
        return _get_summary_line(members[0])
    return " ".join([f"Combines {' and '.join(members)}.", *map(_get_summary_line, members)])


def list_caveats(name: str) -> list[str]:
    """List the `CAVEATS` of the method `name`, or of the methods that it chains."""
    return [CAVEATS[member] for member in _split_chain(name) if member in CAVEATS]


def _split_chain(name: str) -> list[str]:
    """Return the registered names in `name` without their settings, or else `name` itself."""
    members = [section.partition(":")[0] for section in name.split("+")]
    if members[0] not in METHODS:
        return [name]
    return [member for member in members if member in METHODS]  # a value may contain "+" too


def _get_summary_line(name: str) -> str:
    factory = METHODS.get(name)
    preset = ""
    if isinstance(factory, functools.partial):
        settings = ", ".join(f"{key}={value}" for key, value in factory.keywords.items())
        preset = f" Here with {settings}." if settings else ""
        factory = factory.func
    docstring = inspect.cleandoc(factory.__doc__ or "") if factory else ""
    # A dataclass without a docstring has its signature as one.
    if not docstring or re.match(r"\w+\(", docstring):
        return "A custom method."
    return docstring.splitlines()[0].replace("`", "") + preset


def build_verdict(summary: pd.DataFrame) -> list[str]:
    """Return sentences about one condition's rows of `summarize`, starting with the conclusion."""
    source = summary[summary["method"] == "source"].iloc[0]
    method_summary = summary[summary["method"] != "source"].sort_values("gain", ascending=False)
    methods = list(method_summary.itertuples())
    if not methods:
        return ["No method was compared with the classifier.", _describe_source(source)]

    beneficial = [row for row in methods if row.gain_low > 0]
    sentences = ["No method is shown to help.", _describe_source(source)]
    if beneficial:
        best = beneficial[0]
        sentences[0] = f"{best.method} helps: it gains {_format_gain(best)}."
        fixed = format_count(best.fixed, "answer")
        sentences.append(f"{best.method} fixes {fixed} and breaks {best.broken:,}.")
        sentences.append(_describe_cost(best, source))
    for row in methods:
        if not beneficial or row is not beneficial[0]:
            sentences.append(_describe_outcome(row))
        if getattr(row, "note", ""):
            share = f"{row.left_alone:.0f}%"
            sentences.append(f"{row.method} left {share} of the images alone: {row.note}.")
    caveats = [caveat for row in beneficial for caveat in list_caveats(row.method)]
    sentences += dict.fromkeys(caveats)
    if beneficial and len(methods) > 1:
        sentences.append(
            f"The best of {len(methods)} methods tends to look a little better than it is. "
            "Confirm it on other images."
        )
    if source["images"] < MIN_IMAGE_COUNT:
        sentences.append("With so few images, only a very large effect can show.")
    return sentences


def format_count(count: int, noun: str) -> str:
    """Format a count with its noun, such as "1 image" or "1,000 classes"."""
    plural_suffix = "es" if noun.endswith("s") else "s"
    return f"{count:,} {noun}{'' if count == 1 else plural_suffix}"


def _describe_outcome(row: Any) -> str:
    if row.gain_low > 0:
        return f"{row.method} helps too: {_format_gain(row)}."
    if row.gain_high < 0:
        return f"{row.method} does harm: {_format_gain(row)}."
    if row.fixed == row.broken == 0:
        return f"{row.method} fixes no answer and breaks none."
    return f"{row.method} has no clear effect: {_format_gain(row)}."


def _describe_source(source: pd.Series) -> str:
    sample = format_count(source["images"], "image")
    if source["n"] != source["images"]:
        sample = f"{source['n']:,} predictions on {sample}"
    return f"Without adaptation, the classifier is right in {source['accuracy']:.1f}% of {sample}."


def _describe_cost(row: Any, source: pd.Series) -> str:
    sentence = f"It takes {row.seconds_per_image:.2g} s an image"
    if source["seconds_per_image"] > 0:
        ratio = row.seconds_per_image / source["seconds_per_image"]
        sentence += f", {ratio:.1f} times the classifier's own time"
    return f"{sentence}."


def _format_gain(row: Any) -> str:
    low, high = format_interval(row.gain_low, row.gain_high)
    return f"{row.gain:+.1f} points (95% interval {low} to {high})"
