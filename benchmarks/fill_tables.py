"""Rewrite the tables and charts of README.md and docs/ from the recorded runs.

    python -m benchmarks.fill_tables

A generated table is delimited by `<!-- table: NAME -->` and `<!-- end -->`. A run spec is the name
of a recorded run, or "NAME/condition" for one of its conditions.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import pandas as pd

import gdalab
from gdalab.course.recorded import RESULTS, load_recorded_costs
from gdalab.evaluation.intervals import format_interval

ROOT = Path(__file__).resolve().parent.parent
# Zero-shot CLIP B/32 on the released CIFAR-10-C at severity 5 (arXiv 2601.08139v2, Table 1).
PUBLISHED_ACCURACIES = (
    "35.5 40.0 43.2 69.9 41.5 64.5 70.1 70.8 72.3 66.7 81.4 64.5 59.7 48.2 56.6 59.0".split()
)
PANDA_RUNS = {"CIFAR-10": "panda-cifar10", "CIFAR-100": "panda-cifar100"}
PANDA_COLUMNS = ["Without → with Panda", "Bias", "Panda adds"]
PANDA_PAPER_GAINS = {
    "CIFAR-10": {"source": 2.6, "tent": 8.3, "eta": 3.4, "sar": 7.4, "deyo": 1.7},
    "CIFAR-100": {"source": 1.6, "tent": 2.7, "eta": 2.5, "sar": 2.6, "deyo": 4.1},
}
GDA_TABLE_METHODS = ["diffpure:steps=5", "dda:steps=5", "unguided", "gda:marginal=0", "gda"]
# Our run, and the paper's accuracies for the source, DiffPure, DDA, "w/o marginal" and GDA.
GDA_TABLE_1 = {
    "ImageNet-C 3, ResNet-50": ("gda-resnet50/mixed 3", (37.30, 15.83, 38.90, 40.9, 41.70)),
    "ImageNet-C 5, ResNet-50": ("gda-resnet50/mixed 5", (18.7, 16.8, 29.7, 30.2, 31.8)),
    "ImageNet-C 3, ConvNeXt-T": ("gda-convnext", (59.60, 47.23, 63.26, 59.70, 65.24)),
    "ImageNet-C 3, Swin-T": ("gda-swin", (54.33, 35.69, 49.65, 55.86, 59.35)),
}
GDA_DEFAULT_RUNS = {
    "ImageNet-C 3, ResNet-50": "gda-defaults-resnet50/mixed 3",
    "ImageNet-C 5, ResNet-50": "gda-defaults-resnet50/mixed 5",
    "ImageNet-C 3, ConvNeXt-T": "gda-defaults-convnext",
    "ImageNet-C 3, Swin-T": "gda-defaults-swin",
    "Clean ImageNet, ResNet-50": "gda-defaults-clean",
}
GDA_TABLE_2 = {
    "Edges, ResNet-50": ("gda-edges-resnet", (23.0, 13.9, 23.5, 23.9, 25.5)),
    "Edges, CLIP B/32": ("gda-edges-clip", (50.7, 48.9, 44.9, 51.2, 55.5)),
    "Stylized, ResNet-50": ("gda-stylized-resnet", (16.5, 6.1, 19.2, 20.1, 23.0)),
    "Stylized, CLIP B/32": ("gda-stylized-clip", (22.4, 22.4, 21.7, 22.6, 25.1)),
}
GDA_PAPER_SECONDS = {
    "diffpure:steps=5": 31.7,
    "dda:steps=5": 2.1,
    "gda:marginal=0": 2.65,
    "gda": 3.49,
}
HEADLINE_RUNS = {
    "CIFAR-10-C 5, CLIP B/32": "cifar",
    "ImageNet-C 3, ResNet-50": "imagenet/mixed 3",
    "ImageNet-C 5, ResNet-50": "imagenet/mixed 5",
    "ImageNet-C 3, ConvNeXt-T": "imagenet-convnext",
    "ImageNet-C 3, Swin-T": "imagenet-swin",
}
AUTO_RUNS = {
    "CIFAR-10-C 5, CLIP B/32": "auto-cifar",
    "ImageNet-C 3, ResNet-50": "auto-resnet50/mixed 3",
    "ImageNet-C 5, ResNet-50": "auto-resnet50/mixed 5",
    "ImageNet-C 3, ConvNeXt-T": "auto-convnext",
    "ImageNet-C 3, Swin-T": "auto-swin",
    "ImageNet-C-bar 3, ResNet-50": "auto-c-bar",
    "Clean ImageNet, ResNet-50": "auto-clean",
}
STYLE_RUNS = {
    "Edges, ResNet-50": "edges-resnet",
    "Edges, CLIP B/32": "edges-clip",
    "Stylized, ResNet-50": "stylized-resnet",
    "Stylized, CLIP B/32": "stylized-clip",
}
CLEAN_RUNS = {
    "Clean CIFAR-10, CLIP B/32": "cifar-clean",
    "Clean ImageNet, ResNet-50": "imagenet-clean",
    "Clean ImageNet, ConvNeXt-T": "imagenet-clean-convnext",
    "Clean ImageNet, Swin-T": "imagenet-clean-swin",
    "CIFAR-10-C 5, sorted by class": "cifar-one-class",
    "Stylized, ResNet-50, sorted by class": "stylized-one-class",
}


def load_summary(spec: str, by_shift: bool = False) -> pd.DataFrame:
    """Load the summary of a run spec, indexed by method."""
    name, _, condition = spec.partition("/")
    summary = gdalab.recorded(name, by_shift)
    if condition:
        summary = summary[summary["condition"] == condition]
    return summary.set_index("method")


def format_gain(summary: pd.DataFrame, method: str, column: str = "gain") -> str:
    """Format a gain and its interval. The column "lead" is the gain over the method's control."""
    if method not in summary.index:
        return "not run"
    row = summary.loc[method]
    low, high = format_interval(row[f"{column}_low"], row[f"{column}_high"])
    return f"{row[column]:+.1f} ({low} to {high})"


def format_source_cells(summary: pd.DataFrame) -> list[str]:
    """Format the image count and the accuracy without adaptation."""
    return [str(summary.loc["source", "n"]), f"{summary.loc['source', 'accuracy']:.1f}"]


def format_panda_cells(summary: pd.DataFrame, method: str) -> list[str]:
    """Format PANDA_COLUMNS, which compare `method` without and with Panda."""
    combined_method = "panda" if method == "source" else f"{method}+panda"
    pair = summary.loc[[method, combined_method]]
    return [
        " → ".join(f"{value:.1f}" for value in pair["accuracy"]),
        " → ".join(f"{value:.2f}" for value in pair["prediction_bias"]),
        format_gain(summary, combined_method, "lead"),
    ]


def format_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    return pd.DataFrame(rows, columns=header).to_markdown(index=False, disable_numparse=True)


def make_gain_table(runs: Mapping[str, str], methods: Sequence[str]) -> str:
    """Tabulate the gains of `methods`, with one row for each {title: run spec}."""
    rows = []
    for title, spec in runs.items():
        summary = load_summary(spec)
        gains = [format_gain(summary, method) for method in methods]
        rows.append([title, *format_source_cells(summary), *gains])
    method_titles = [f"`{method}`" for method in methods]
    return format_table(["Setting", "n", "`source`", *method_titles], rows)


def make_corruption_table() -> str:
    header = ["Corruption"]
    rows = {shift: [shift] for shift in gdalab.CORRUPTIONS}
    for severity in (3, 5):
        summary = load_summary(f"auto-resnet50/mixed {severity}", by_shift=True)
        header.append(f"Severity {severity}")
        for shift, row in rows.items():
            row.append(format_gain(summary[summary["shift"] == shift], "auto"))
    return format_table(header, list(rows.values()))


def make_detection_table() -> str:
    scores = pd.read_csv(RESULTS / "detection.csv", index_col="shift")
    rows = []
    for shift, row in scores.iterrows():
        rows.append([shift, f"{row['n']:.0f}", f"{row['map']:.1f}", format_gain(scores, shift)])
    return format_table(["Images", "n", "mAP", "Restoring adds"], rows)


def make_stream_table() -> str:
    scores = pd.read_csv(RESULTS / "streams.csv", index_col="method")
    summaries = dict(list(scores.groupby("setting", sort=False)))
    accuracies = [f"{summary.loc['source', 'accuracy']:.1f}" for summary in summaries.values()]
    rows = [["`source`, in %", *accuracies]]
    for method in scores.index.unique().drop("source"):
        gains = [format_gain(summary, method) for summary in summaries.values()]
        rows.append([f"`{method}`", *gains])
    return format_table(["Method", *summaries], rows)


def make_harm_table() -> str:
    scores = pd.read_csv(RESULTS / "harm.csv", index_col="situation")
    rows = []
    for name, row in scores.iterrows():
        accuracy = f"{row['accuracy']:.1f}"
        left_alone = f"{row['left_alone']:.0f}%"
        rows.append([name, row["n"], accuracy, left_alone, format_gain(scores, name)])
    return format_table(["Situation", "n", "`source`", "Left alone", "`auto`"], rows)


def make_published_accuracy_table() -> str:
    summaries = [load_summary("cifar-source", by_shift=True), load_summary("cifar-source")]
    rows = []
    for row, published in zip(pd.concat(summaries).itertuples(), PUBLISHED_ACCURACIES, strict=True):
        margin = 1.96 * (row.accuracy * (100 - row.accuracy) / 1000) ** 0.5
        rows.append([row.shift, f"{row.accuracy:.1f} ± {margin:.1f}", published])
    return format_table(["Corruption", "gdalab (1,000 images)", "Published (10,000)"], rows)


def make_panda_table(methods_by_run: Mapping[str, Sequence[str]]) -> str:
    rows = []
    for run_name, methods in methods_by_run.items():
        summary = load_summary(run_name)
        for method in methods:
            cells = format_panda_cells(summary, method)
            rows.append([f"`{method}`", run_name, summary.loc[method, "n"], *cells])
    return format_table(["Method", "Run", "n", *PANDA_COLUMNS], rows)


def make_panda_paper_table() -> str:
    rows = []
    for dataset_name, paper_gains in PANDA_PAPER_GAINS.items():
        summary = load_summary(PANDA_RUNS[dataset_name])
        for method, paper_gain in paper_gains.items():
            cells = format_panda_cells(summary, method)
            rows.append([dataset_name, f"`{method}`", *cells, f"{paper_gain:+.1f}"])
    return format_table(["Data", "Method", *PANDA_COLUMNS, "Paper's gain"], rows)


def make_gda_paper_table(runs: Mapping[str, tuple[str, Sequence[float]]]) -> str:
    """Tabulate two rows for each run: our gains, then the paper's."""
    paper_methods = [method for method in GDA_TABLE_METHODS if method != "unguided"]
    rows = []
    for title, (spec, paper_accuracies) in runs.items():
        summary = load_summary(spec)
        gains = [format_gain(summary, method) for method in GDA_TABLE_METHODS]
        rows.append([title, *format_source_cells(summary), *gains])

        source_accuracy, *accuracies = paper_accuracies
        paper_gains = dict.fromkeys(GDA_TABLE_METHODS, "")
        for method, accuracy in zip(paper_methods, accuracies, strict=True):
            paper_gains[method] = f"{accuracy - source_accuracy:+.1f}"
        rows.append(["*paper*", "", f"{source_accuracy:.1f}", *paper_gains.values()])
    method_titles = [f"`{method}`" for method in GDA_TABLE_METHODS]
    return format_table(["Setting", "n", "`source`", *method_titles], rows)


def make_guidance_table() -> str:
    def make_row(title: str, summary: pd.DataFrame, column: str) -> list[object]:
        return [title, summary.loc["gda", "n"], format_gain(summary, "gda", column)]

    rows = []
    for title, (spec, _) in GDA_TABLE_1.items():
        rows.append(make_row(title, load_summary(spec), "lead"))

    # Pool the settings as seeds of one run, so that the interval counts each image once.
    parts = []
    for run_name in ("gda-resnet50", "gda-convnext", "gda-swin"):
        for _, predictions in gdalab.recorded_rows(run_name).groupby("severity"):
            parts.append(predictions.assign(seed=len(parts), severity=3))
    pooled = gdalab.summarize(pd.concat(parts), baseline="unguided").set_index("method")
    rows.append(make_row("All four", pooled, "gain"))
    rows.append(make_row("CIFAR-10-C 5, CLIP B/32", load_summary("cifar-guidance"), "lead"))
    return format_table(["Setting", "n", "`gda` over `unguided`"], rows)


def make_settings_table(baseline: str, *run_names: str) -> str:
    """Tabulate every method in the runs against `baseline`."""
    summaries = []
    for name in run_names:
        summaries.append(gdalab.summarize(gdalab.recorded_rows(name), baseline=baseline))
    summary = pd.concat(summaries).drop_duplicates("method").set_index("method")
    rows = []
    for method, accuracy in summary["accuracy"].items():
        gain = "" if method == baseline else format_gain(summary, method)
        rows.append([f"`{method}`", f"{accuracy:.1f}", gain])
    return format_table(["Method", "Accuracy", f"Points over `{baseline}`"], rows)


def make_gda_time_table() -> str:
    mean_seconds = gdalab.recorded_rows("imagenet-costs").groupby("method")["seconds"].mean()
    rows = []
    for method, seconds in mean_seconds.sort_values().items():
        rows.append([f"`{method}`", f"{seconds:.2g}", GDA_PAPER_SECONDS.get(method, "")])
    return format_table(["Method", "Seconds per image", "Paper's seconds"], rows)


def make_front_page_table() -> str:
    def make_row(method: str, title: str, spec: str, paper_gain: str) -> list[str]:
        summary = load_summary(spec)
        gain = format_gain(summary, method)
        return [f"`{method}`", title, *format_source_cells(summary), gain, paper_gain]

    rows = []
    for title, (_, accuracies) in GDA_TABLE_1.items():
        spec = GDA_DEFAULT_RUNS[title]
        rows.append(make_row("gda", title, spec, f"{accuracies[-1] - accuracies[0]:+.1f}"))
    for dataset_name, spec in PANDA_RUNS.items():
        paper_gain = PANDA_PAPER_GAINS[dataset_name]["source"]
        rows.append(make_row("panda", f"{dataset_name}-C 5, CLIP B/32", spec, f"{paper_gain:+.1f}"))
    for title, spec in AUTO_RUNS.items():
        rows.append(make_row("auto", title, spec, ""))
    return format_table(["Method", "Setting", "n", "`source`", "Gain", "Paper's gain"], rows)


def make_baseline_table() -> str:
    run_names = ("cifar-online", "cifar-views", "cifar-slow", "imagenet-batches", "imagenet-memo")
    rows = []
    for run_name in run_names:
        summary = load_summary(run_name)
        for method, row in summary.iterrows():
            if re.search("source|panda|^gda|^dda|unguided|classical|auto", method):
                continue
            label = method.replace(":clean=imagenet_tune", "")
            gain = format_gain(summary, method)
            rows.append([f"`{label}`", run_name, row["n"], f"{row['accuracy']:.1f}", gain])
    return format_table(["Method", "Run", "n", "Accuracy", "Gain"], rows)


def make_cost_table() -> str:
    costs = load_recorded_costs()["seconds_per_image"].sort_values()
    rows = [[f"`{method}`", f"{seconds:.2g}"] for method, seconds in costs.items()]
    return format_table(["Method", "Seconds per image"], rows)


TABLES: dict[str, Callable[[], str]] = {
    "headline": lambda: make_gain_table(HEADLINE_RUNS, ["panda", "classical"]),
    "auto": lambda: make_gain_table(AUTO_RUNS, ["auto"]),
    "detection": make_detection_table,
    "streams": make_stream_table,
    "styles": lambda: make_gain_table(STYLE_RUNS, ["panda", "classical"]),
    "harm": make_harm_table,
    "clean": lambda: make_gain_table(CLEAN_RUNS, ["panda"]),
    "front_page": make_front_page_table,
    "gda_table_1": lambda: make_gda_paper_table(GDA_TABLE_1),
    "gda_table_2": lambda: make_gda_paper_table(GDA_TABLE_2),
    "gda_table_4": make_gda_time_table,
    "gda_settings": lambda: make_settings_table("gda", "gda-settings", "gda-heavy"),
    "gda_defaults": lambda: make_gain_table(GDA_DEFAULT_RUNS, ["gda"]),
    "guidance": make_guidance_table,
    "slow": lambda: make_gain_table(
        {"CIFAR-10-C 5, CLIP B/32": "cifar-slow", "ImageNet-C 3, ResNet-50": "imagenet-slow"},
        ["gda-paper"],
    ),
    "corruptions": make_corruption_table,
    "published": make_published_accuracy_table,
    "panda_table_1": make_panda_paper_table,
    "panda_settings": lambda: make_settings_table("panda", "panda-settings"),
    "panda_more": lambda: make_panda_table({"panda-drift": ["tent"], "panda-siglip": ["source"]}),
    "panda": lambda: make_panda_table(
        {
            "cifar-tent": ["tent"],
            "cifar-online": ["source", "tent", "eta", "sar", "dmn", "bat"],
            "cifar-views": ["tpt", "tps", "zero", "gda"],
        }
    ),
    "baselines": make_baseline_table,
    "costs": make_cost_table,
}


def fill_tables(text: str) -> str:
    """Return the Markdown `text` with each generated table recomputed."""

    def replace_table(match: re.Match[str]) -> str:
        name = match[1]
        return f"<!-- table: {name} -->\n{TABLES[name]()}\n<!-- end -->"

    return re.sub(r"<!-- table: (\w+) -->\n.*?<!-- end -->", replace_table, text, flags=re.DOTALL)


def save_charts() -> None:
    shifted = gdalab.recorded_rows("gda-resnet50")
    shifted = shifted.query("severity == 3 and method != 'gda:marginal=0'")
    clean = gdalab.recorded_rows("gda-clean")
    charts = {
        "gda-fig3": gdalab.plot.gains(shifted, by="shift"),
        "gda-fig4": gdalab.plot.entropy(pd.concat([clean, shifted])),
        "panda-drift": gdalab.plot.stream(gdalab.recorded_rows("panda-drift"), window=500),
    }
    for name, figure in charts.items():
        figure.savefig(ROOT / f"docs/images/{name}.png", dpi=90)


def main() -> None:
    save_charts()
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        page.write_text(fill_tables(page.read_text("utf-8")), "utf-8")


if __name__ == "__main__":
    main()
