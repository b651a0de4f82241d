"""Figures, tables and the report show the run's values, and show user-supplied text literally."""

import io
import re
import shutil
import subprocess
from pathlib import Path

import matplotlib
import numpy as np
import pandas as pd
import pytest
import torch
from conftest import random_images
from matplotlib.cbook import is_math_text
from matplotlib.text import Text
from playwright.sync_api import sync_playwright
from test_browser import CHROMIUM, CHROMIUM_ARGS
from torch import nn

import gdalab
from gdalab import GdalabError, plot, summarize
from gdalab.cli import main

# Names with characters that are special in HTML, LaTeX, mathtext or CSV.
CLASSES = ["<script>alert(1)</script>", r"$\frac{$", "=1+1 é"]
INVERSE_METHOD = r"_roll β=50% & $x^$ #1 <b>~\ 猫"
HARMFUL_METHOD = "[worse]"
SHIFT = '"><img src=x> $a_$'


def has_cjk_font():
    return shutil.which("fc-list") and subprocess.check_output(["fc-list", ":charset=732b 306d"])


class DominantChannelNetwork(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Conv2d(3, 3, 1, bias=False), nn.AdaptiveAvgPool2d(1), nn.Flatten())
        self[0].weight.data = 8 * torch.eye(3)[..., None, None]


def make_roll_method(channel_offset):
    class RollChannels(gdalab.Method):
        def adapt(self, x):
            images = x.roll(channel_offset, 1)
            return gdalab.Output(self.classifier(images), images)

    return RollChannels


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    """INVERSE_METHOD undoes SHIFT. Both methods misclassify every clean image."""
    directory = tmp_path_factory.mktemp("run")
    labels = torch.arange(30) % 3
    x = 0.6 * torch.eye(3)[labels, :, None, None] + 0.4 * random_images(30)
    data = (x, np.array(CLASSES)[labels])
    classifier = gdalab.load_classifier(DominantChannelNetwork(), CLASSES)
    methods = {INVERSE_METHOD: make_roll_method(-1), HARMFUL_METHOD: make_roll_method(1)}
    shifts = ["none", {SHIFT: lambda x, _: x.roll(1, 1)}]
    gdalab.evaluate(data, classifier, methods, shifts, seed=[0, 1], out=directory)
    return directory


@pytest.fixture(scope="module")
def rows(run_directory):
    return gdalab.load_predictions(run_directory)


def render_texts(figure):
    figure.draw_without_rendering()  # raises if a text is parsed as invalid mathtext
    return {text.get_text().replace(r"\$", "$") for text in figure.findobj(Text)}


def test_entropy_has_a_box_for_clean_corrupted_and_each_method(rows):
    figure = plot.entropy(rows)
    assert {"clean", "corrupted", INVERSE_METHOD, HARMFUL_METHOD, SHIFT} <= render_texts(figure)
    (axis,) = figure.axes
    clean_entropy = rows.query("stream == 'none' and method == 'source'")["entropy"]
    box_y = axis.patches[0].get_path().vertices[:, 1]
    expected_quartiles = clean_entropy.quantile([0.25, 0.75]).tolist()
    assert [box_y.min(), box_y.max()] == pytest.approx(expected_quartiles)


def test_box_chart_whiskers_span_the_full_range():
    axis = plot.box_chart({"panel": {"sample": [*range(20), 500]}}, "value").axes[0]
    y = np.concatenate([line.get_ydata() for line in axis.lines])
    assert (y.min(), y.max()) == (0, 500)


def test_gain_figures_match_the_summary(rows):
    summary = summarize(rows).query("condition != 'clean'")
    expected = summary[summary["method"] == INVERSE_METHOD].iloc[0]
    cases = [  # the figure, the index of its panel, and the coordinate that holds the gain
        (plot.gains(rows), 1, 0),
        (plot.gains(rows, by="shift"), 0, 1),
        (plot.gain_chart(summary), 0, 0),
    ]
    for figure, panel_index, coordinate in cases:
        assert any(INVERSE_METHOD in text for text in render_texts(figure))
        point, _, (error_bar,) = figure.axes[panel_index].containers[0]
        assert point.get_xydata()[0, coordinate] == expected["gain"] == 100
        interval = error_bar.get_segments()[0][:, coordinate]
        assert interval == pytest.approx([expected["gain_low"], 100])


def test_stream_shows_each_methods_accuracy(run_directory):
    axis = plot.stream(run_directory, window=5).axes[0]
    curves = [line for line in axis.lines if len(line.get_xdata()) > 2]
    assert [set(line.get_ydata()) for line in curves] == [{100}, {0}, {0}, {0}, {100}, {0}]


def test_bias_shows_predicted_minus_true_frequency(rows):
    figure = plot.bias(rows.assign(prediction=0, prediction_name=min(CLASSES)))
    bar_heights = sorted(figure.axes[0].containers[0].datavalues)
    assert bar_heights == pytest.approx([-100 / 3, -100 / 3, 200 / 3])
    assert set(CLASSES) <= render_texts(figure)


def test_changes_shows_the_methods_input_and_output(rows):
    figure = plot.changes(rows, INVERSE_METHOD)
    expected_headers = {f"{INVERSE_METHOD} fixed 60 of 120", f"{INVERSE_METHOD} broke 60 of 120"}
    assert expected_headers <= render_texts(figure)
    images = [np.array(axis.images[0].get_array()) for axis in figure.axes if axis.images]
    assert len(images) >= 16
    before, overlay, after = images[:3]
    assert np.array_equal(np.roll(before, -1, 2), after)
    assert np.ptp(overlay - 0.55 * before, axis=(0, 1)).max() > 50


def test_changes_rejects_rows_without_examples(rows):
    with pytest.raises(GdalabError, match="no example images"):
        plot.changes(pd.DataFrame(rows.to_dict()), INVERSE_METHOD)


def test_examples_false_stores_no_images(arrays, classifier, tmp_path):
    gdalab.evaluate(arrays, classifier, "bn", examples=False, out=tmp_path / "run")
    assert not list((tmp_path / "run").rglob("*.npz"))


def test_run_without_output_directory_has_examples(arrays, classifier):
    figure = plot.changes(gdalab.evaluate(arrays, classifier, "bn"), "bn")
    assert any(axis.images for axis in figure.axes)


def test_changes_has_no_map_after_a_method_that_adapts_the_model(arrays, classifier):
    figure = plot.changes(gdalab.evaluate(arrays, classifier, "bn"), "bn")
    has_image = np.reshape([bool(axis.images) for axis in figure.axes], (-1, 9))
    assert has_image[:, [1, 6]].any() and not has_image[:, [3, 8]].any()


def test_adaptation_figure_has_no_map_after_a_method_that_adapts_the_model(classifier):
    x = random_images(1)
    logits = classifier(x)
    for final_logits, expect_blank in [(logits, False), (-logits, True)]:
        figure = plot.adaptation_figure(classifier, {"input": x, "adapted": x}, final_logits)
        assert (figure.axes[-1].images[0].get_array() == 255).all() == expect_blank


@pytest.mark.parametrize("gains", [[0.0] * 25, [0, 0.1, 0.2, 30, 30.1], [5.0]])
def test_cost_chart_labels_are_apart_and_inside_the_figure(gains):
    names = [f"tent+panda:beta={index}" for index in range(len(gains))]
    summary = pd.DataFrame({"method": names, "gain": gains, "seconds_per_image": 0.1})
    summary = summary.eval("gain_low = gain - 1").eval("gain_high = gain + 1")
    figure = plot.cost_chart(summary)
    figure.draw_without_rendering()
    labels = figure.axes[0].texts
    assert {label.get_text(): label.xy[1] for label in labels} == dict(
        zip(names, gains, strict=True)
    )
    boxes = [Text.get_window_extent(label) for label in labels]
    assert all(box.count_overlaps(boxes) == 1 for box in boxes)
    assert all(figure.bbox.contains(*corner) for box in boxes for corner in box.corners())


@pytest.mark.skipif(not has_cjk_font(), reason="needs a CJK font")
@pytest.mark.filterwarnings("error:Glyph")
@pytest.mark.parametrize("file_format", ["png", "pdf", "svg"])
def test_figures_use_an_installed_font_for_cjk_names(file_format):
    families = list(matplotlib.rcParams["font.family"])
    table = pd.DataFrame({"a": [1.0, 2.0]}, index=["猫", "犬"])
    for figure in (plot.line_chart({"b": table}), plot.image_grid(random_images(1), ["ねこ"])):
        figure.savefig(io.BytesIO(), format=file_format)
    assert matplotlib.rcParams["font.family"] == families


@pytest.mark.parametrize("name", ["$name^$", "$5 to $10", r"a\$b$", "$"])
def test_charts_show_names_literally(name):
    title, column, index = f"title {name}", f"_column {name}", f"index {name}"
    table = pd.DataFrame({column: [1.0, 2.0]}, index=[index, "other"])
    figures = [
        plot.line_chart({title: table}),
        plot.bar_chart(table, title),
        plot.heat_tables({title: table}),
        plot.box_chart({title: {column: [1, 2]}}, index),
        plot.scatter_chart({title: {column: [[1, 2]]}}, [index, ""]),
    ]
    for figure in figures:
        assert {title, column, index} <= render_texts(figure)
        assert not any(is_math_text(text.get_text()) for text in figure.findobj(Text))


def test_steps_and_gradients_match_the_recorded_steps(classifier, prior):
    losses = {"$custom^$": (0.2, lambda x0: x0.mean((1, 2, 3)))}
    gda = gdalab.GDA(classifier, prior=prior, style=0, content=0, steps=3, losses=losses)
    steps = list(gda.steps(random_images(2)))
    last_image = plot.steps(steps, image=1).axes[-1].images[0].get_array()
    assert np.array_equal(last_image, gdalab.to_pil(steps[-1].x0[1]))

    figure = plot.gradients(steps)
    assert {"$custom^$", "marginal"} <= render_texts(figure)
    custom_bars, marginal_bars = figure.axes[-1].containers
    updates = [step.pushes["marginal"][0] for step in steps[:2]]
    expected_rms = [127.5 * float(update.square().mean().sqrt()) for update in updates]
    assert marginal_bars.datavalues == pytest.approx(expected_rms, rel=1e-4)
    # Two iterations on a linear loss: 0.01 and 0.014 in [-1,1], scaled by √ᾱ ≈ 1.
    assert custom_bars.datavalues == pytest.approx([127.5 * 0.024] * 2, rel=0.02)


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
@pytest.mark.parametrize("options", [{}, {"by": "shift"}, {"by": "seed"}, {"columns": "shift"}])
def test_latex_table_compiles_with_special_characters(rows, tmp_path, options):
    table = gdalab.to_latex(rows, **options)
    assert r"\_roll $\beta$=50\% \& \$x\textasciicircum{}\$ \#1" in table
    assert (r"\textbf{100.0}" if "columns" in options else "$+100.0$") in table
    all_characters = "".join(map(chr, range(1, 0x400)))
    table += gdalab.to_latex(rows.replace({"method": {HARMFUL_METHOD: all_characters}}))
    source = rf"\documentclass{{article}}\begin{{document}}{table}\end{{document}}"
    (tmp_path / "table.tex").write_text(source, encoding="utf-8")
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "table.tex"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace")
    assert result.returncode == 0, result.stdout[-900:]


@pytest.mark.parametrize("methods", ["source", "panda"])
@pytest.mark.parametrize("corruptions", ["none", "mixed", "fog,snow"])
def test_report_handles_small_runs(arrays, classifier, tmp_path, methods, corruptions):
    limit = 1 if corruptions == "none" else 7
    rows = gdalab.evaluate(arrays, classifier, methods, corruptions, [1, 5], limit=limit)
    page = gdalab.report(rows, tmp_path / "report.html").read_text(encoding="utf-8")
    assert page.count("<img") >= 3
    assert "No method" in page
    page_without_images = re.sub("base64,[^>]*", "", page)
    assert not re.search(r"\bnan\b", page_without_images)


def get_red_component(page, css_property):
    color = page.evaluate(f"getComputedStyle(document.body).{css_property}")
    return int(color.removeprefix("rgb(").split(",")[0])


@pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on PATH")
def test_report_renders_in_a_browser(run_directory):
    assert main(["report", str(run_directory)]) == 0
    report_path = run_directory / "report.html"
    assert str(run_directory) not in report_path.read_text(encoding="utf-8")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=CHROMIUM_ARGS)
        for color_scheme in ("light", "dark"):
            page = browser.new_page(color_scheme=color_scheme)
            urls = []
            page.on("request", lambda request, urls=urls: urls.append(request.url))
            page.goto(report_path.as_uri())

            shifted_verdict, clean_verdict = page.locator("section").all_inner_texts()
            assert f"{INVERSE_METHOD} helps: it gains +100.0 points" in shifted_verdict
            assert "No method is shown to help" in clean_verdict
            assert f"{HARMFUL_METHOD} does harm" in clean_verdict
            assert SHIFT in page.inner_text("body")
            assert page.locator("script, b").count() == 0
            assert all(page.evaluate("[...document.images].map(image => image.naturalWidth)"))
            assert [url for url in urls if not url.startswith("data:")] == [report_path.as_uri()]

            page.set_viewport_size({"width": 390, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") == 390
            boxes = [interval.bounding_box() for interval in page.locator(".interval").all()]
            assert len(boxes) == 6 and all(box["x"] + box["width"] <= 374 for box in boxes)

            contrast = get_red_component(page, "backgroundColor") - get_red_component(page, "color")
            assert contrast > 180 if color_scheme == "light" else contrast < -180
        browser.close()


def test_report_rejects_a_path_that_is_not_html(run_directory):
    with pytest.raises(GdalabError, match=r"\.html"):
        gdalab.report(run_directory, run_directory / "predictions.csv")


def test_report_rejects_a_directory_without_a_run(tmp_path):
    with pytest.raises(GdalabError, match="not a run"):
        gdalab.report(tmp_path)


@pytest.mark.real
def test_publishing_guide_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    guide = (Path(__file__).parent.parent / "docs/publishing.md").read_text(encoding="utf-8")
    study_code, setup_code = re.findall(r"```python3\n(.*?)```", guide, re.DOTALL)
    exec(setup_code.replace(":12]", ":3]"), {})
    namespace = {}
    exec(study_code, namespace)
    assert namespace["rows"]["seed"].nunique() == 3
    assert "banding" in Path("table.tex").read_text(encoding="utf-8")
    assert Path("figure-4.pdf").stat().st_size > 0
    assert "gda-mse" in Path("report.html").read_text(encoding="utf-8")
