"""Summaries, LaTeX tables, reports and CSV files of predictions whose results are known."""

import dataclasses
import html
import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import gdalab
from gdalab import GdalabError, plot, summarize, to_latex
from gdalab.evaluation.table import save_table
from gdalab.plot.verdict import describe_method


def make_rows(correct_counts, count=40, shift="fog", **columns):
    """Each method is correct on its first `correct_counts[method]` images. Labels alternate."""
    positions = np.arange(count)
    labels = positions % 2
    tables = []
    for method, correct_count in correct_counts.items():
        predictions = np.where(positions < correct_count, labels, 1 - labels)
        table = {
            "position": positions,
            "image": positions.astype(str),
            "stream": shift,
            "shift": shift,
            "severity": 0 if shift == "none" else 5,
            "method": method,
            "label": labels,
            "prediction": predictions,
            "entropy": 0.5,
            "confidence": 0.8,
            "seconds": 0.1,
            "label_name": np.array(["cat", "dog"])[labels],
            "prediction_name": np.array(["cat", "dog"])[predictions],
            "seed": 0,
        }
        tables.append(pd.DataFrame(table | columns))
    return pd.concat(tables, ignore_index=True)


@pytest.fixture
def render_report(tmp_path, monkeypatch):
    """Return a function from rows to the report's text, which skips rasterizing the figures."""
    monkeypatch.setattr("gdalab.plot.report.figure_to_png", lambda figure, dpi: b"")

    def render_text(rows):
        page = gdalab.report(rows, tmp_path / "report.html").read_text(encoding="utf-8")
        return " ".join(html.unescape(re.sub("<[^>]*>", " ", page)).split())

    return render_text


@pytest.mark.parametrize(
    ("column", "values"),
    [
        ("protocol", ["reset", "continual"]),
        ("order", ["shuffled", "dirichlet:0.1"]),
        ("batch_size", [40, 50]),
        ("classifier", ["resnet50", "swin"]),
        ("data", ["cifar10", "scans"]),
    ],
)
def test_unlike_runs_are_never_pooled(column, values):
    first = make_rows({"source": 20, "tent": 24}, **{column: values[0]})
    second = make_rows({"source": 10, "tent": 9}, **{column: values[1]})
    assert column not in summarize(first)
    rows = pd.concat([first, second]).sample(frac=1, random_state=0)
    for by in (None, "shift", column):
        gains = summarize(rows, by).query("method == 'tent'").set_index(column)["gain"]
        assert gains.to_dict() == pytest.approx({values[0]: 10, values[1]: -2.5})
        table = to_latex(rows, by)
        assert "+10.0" in table and "-2.5" in table and "+3.8" not in table
    for columns in ("shift", column):
        table = to_latex(rows, columns=columns)
        assert "60.0" in table and "22.5" in table and "41.2" not in table


def test_rows_without_a_setting_are_kept_apart_from_rows_with_it(render_report):
    old = make_rows({"source": 20, "tent": 24})
    new = make_rows({"source": 10, "tent": 9}, batch_size=10, scope="stream", visit=0)
    rows = pd.concat([old, new])
    assert summarize(rows)["gain"].tolist() == pytest.approx([0, 10, 0, -2.5])
    assert summarize(rows).loc[1, "gain_low"] == summarize(old).loc[1, "gain_low"]
    text = render_report(rows)
    assert "(batch_size=unknown)" in text and "(batch_size=10)" in text
    assert len(plot.gains(rows).axes) == len(plot.entropy(rows).axes) == 2
    assert len(plot.bias(rows).axes[0].containers) == 4
    assert len(plot.stream(rows).legends[0].texts) == 4


def test_stream_shows_each_visit_of_a_stream():
    visits = [("fog", 0, 40), ("snow", 0, 40), ("fog", 1, 0)]
    rows = pd.concat(make_rows({"source": n}, 40, shift, visit=v) for shift, v, n in visits)
    curves = [line for line in plot.stream(rows).axes[0].lines if len(line.get_xdata()) > 2]
    assert [set(line.get_ydata()) for line in curves] == [{100}, {100}, {0}]


@pytest.mark.parametrize("batch_method", ["source", "bn"])
def test_interval_allows_for_the_scope_of_the_method_and_of_the_baseline(batch_method):
    """All fixed answers are in two of ten batches."""
    rows = make_rows({"source": 0, "bn": 40}, 200, batch_size=20, scope="image")
    assert summarize(rows).loc[1, "gain_low"] > 14
    rows.loc[rows["method"] == batch_method, "scope"] = "batch"
    assert summarize(rows).loc[1, "gain_low"] < 8


def test_summary_and_report_say_why_nearly_all_images_were_left_alone(render_report):
    rows = make_rows({"source": 20, "auto": 20, "gda": 20}, reason="")
    assert "note" not in summarize(rows)
    rows.loc[(rows["method"] == "auto") & (rows["position"] >= 2), "reason"] = "it is in range"
    rows.loc[(rows["method"] == "gda") & (rows["position"] >= 20), "reason"] = "it is certain"
    summary = summarize(rows)
    assert summary["left_alone"].tolist() == [0, 95, 50]
    assert summary["note"].tolist() == ["", "it is in range", ""]
    text = render_report(rows)
    assert "auto left 95% of the images alone: it is in range." in text
    assert "it is certain" not in text


def test_reasons_are_stored_and_resumed(arrays, classifier, tmp_path):
    class SkipDark(gdalab.Method):
        def adapt(self, x):
            is_dark = x.mean((1, 2, 3)) < 0.5
            reasons = ["=dark" if value else "bright" for value in is_dark]
            return gdalab.Output(self.classifier(x), x, left_alone=is_dark, reasons=reasons)

    is_dark = gdalab.load_dataset(arrays).images().mean((1, 2, 3)) < 0.5
    expected = [""] * 24 + ["=dark" if value else "" for value in is_dark]
    assert 0 < is_dark.sum() < 24
    for _ in range(2):
        rows = gdalab.evaluate(arrays, classifier, {"skip": SkipDark}, out=tmp_path / "run")
        assert rows["reason"].tolist() == expected
    assert gdalab.load_predictions(tmp_path / "run")["reason"].tolist() == expected


def test_runs_on_different_data_are_summarized_apart(arrays, classifier):
    other = arrays.with_name("other.npz")
    other.write_bytes(arrays.read_bytes())
    rows = pd.concat(gdalab.evaluate(data, classifier, "source") for data in (arrays, other))
    assert summarize(rows)["n"].tolist() == [24, 24]


def test_latex_columns_have_means_deviations_and_the_best_in_bold():
    counts = {"none": [(40, 36), (40, 36)], "fog": [(8, 20), (12, 28)], "snow": [(20, 16), (20, 8)]}
    rows = pd.concat(
        make_rows({"source": source, "tent": tent}, shift=shift, seed=seed)
        for shift, seed_counts in counts.items()
        for seed, (source, tent) in enumerate(seed_counts)
    )
    table = (
        to_latex(rows, columns="shift").replace(r"\scriptsize$\pm$", "").replace(r"\textbf", "*")
    )
    assert re.search("Method & No shift & .*fog.* & .*snow.* & Mean", table)
    assert "source & *{100.0}{0.0} & 25.0{7.1} & *{50.0}{0.0} & 37.5{3.5} " in table
    assert "tent & 90.0{0.0} & *{60.0}{14.1} & 30.0{14.1} & *{45.0}{0.0} " in table
    assert r"\pm" not in to_latex(rows.query("seed == 0"), columns="shift")


def test_latex_columns_have_no_mean_for_a_method_that_lacks_a_shift():
    rows = pd.concat([make_rows({"source": 8, "bn": 40}), make_rows({"source": 8}, shift="snow")])
    assert r"bn & \textbf{100.0} & -- & -- " in to_latex(rows, columns="shift")
    with pytest.raises(GdalabError, match="not both"):
        to_latex(rows, by="seed", columns="shift")


def test_report_of_unshifted_images_and_a_method_without_effect(render_report):
    text = render_report(make_rows({"source": 3, "bn": 3, "tent": 2}, 4, "none"))
    assert "bn fixes no answer and breaks none." in text
    assert not re.search("best|clean", text)
    assert "Class n source bn tent dog 2 50.0 50.0 50.0 cat 2 100.0 100.0 50.0" in text


def test_report_uses_the_singular_for_one(render_report):
    text = render_report(make_rows({"source": 0, "bn": 1}, 1))
    assert "of 1 image." in text and not re.search(r"\b1 (images|classes|answers)", text)


def test_report_explains_methods_and_autos_training(render_report):
    text = render_report(make_rows({"source": 5, "auto": 30, "tent+panda:beta=0.3": 5}))
    for name in ("source", "tent", "panda"):
        assert gdalab.METHODS[name].__doc__.splitlines()[0].replace("`", "") in text
    assert text.count("trained on degradations like ImageNet-C's") == 2  # verdict and methods


def test_a_chain_is_described_by_its_members():
    expected = " ".join(["Combines gda and tent.", describe_method("gda"), describe_method("tent")])
    assert describe_method("gda:marginal=1e+3+tent:rate=1") == expected


def test_every_method_has_its_own_description(monkeypatch):
    descriptions = {describe_method(name) for name in gdalab.METHODS}
    assert len(descriptions) == len(gdalab.METHODS)
    undocumented = dataclasses.make_dataclass("Mirror", [], bases=(gdalab.Method,))
    monkeypatch.setitem(gdalab.METHODS, "mirror", undocumented)
    assert describe_method("mirror") == describe_method("unregistered") == "A custom method."


def test_report_has_no_absolute_path_and_keeps_methods_apart(render_report):
    counts = {
        "source": 4,
        "gda:prior=/home/private/set one/prior:steps=3": 8,
        "gda:prior=/home/private/set two/prior:steps=3": 12,
        r"auto:clean=C:\Users\private\scans": 16,
    }
    text = render_report(make_rows(counts, data="/srv/private/field", classifier="hf:/private/vit"))
    assert "private" not in text
    assert "gda:prior=set one/prior:steps=3 20.0 +10.0" in text and "30.0 +20.0" in text


def test_report_has_example_images_only_on_request(arrays, classifier, render_report):
    rows = gdalab.evaluate(arrays, classifier, "bn", examples=True)
    for is_requested in (True, False):
        rows.attrs["examples"] = is_requested
        assert ("Images whose answer" in render_report(rows)) == is_requested


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory, classifier):
    directory = tmp_path_factory.mktemp("run")
    data = (np.zeros((2, 16, 16, 3), np.uint8), np.array(["a", "b"]))
    gdalab.evaluate(data, classifier, "source", out=directory)
    return directory


@given(st.text(st.characters(exclude_categories=["Cs"])))
@example("gain\r")
@example("\ra\r\nb\n")
@example('\'=1,"2"')
@example("\ufeff\x1a\x85\u2028 ")
@example("NaN")
def test_a_name_survives_the_csv_file(run_directory, name):
    columns = ["image", "stream", "shift", "method", "label_name", "prediction_name"]
    rows = gdalab.load_predictions(run_directory).assign(**dict.fromkeys(columns, name))
    save_table(run_directory / "predictions.csv", rows)
    assert gdalab.load_predictions(run_directory)[columns].values.tolist() == [[name] * 6] * 2
