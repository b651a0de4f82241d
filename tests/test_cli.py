"""The commands, with built-in models and data."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from conftest import write_images
from PIL import Image

import gdalab
from gdalab.cli import main


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_help_does_not_import_torch():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "gdalab", "--help"],
        capture_output=True,
        text=True,
        check=True,
    )
    assert "evaluate" in result.stdout and "torch" not in result.stderr


@pytest.mark.real
def test_demo_restores_the_original_prediction(capsys):
    assert main(["demo"]) == 0
    labels = dict(re.findall(r"^(\w+) +(.*?) \(", capsys.readouterr().out, re.MULTILINE))
    assert labels["original"] == labels["adapted"] != labels["shifted"]
    assert Image.open("gdalab-output/demo.png").width > 1000


@pytest.mark.real
def test_adapt_overwrites_nothing_and_continues_after_an_unreadable_file(tmp_path, capsys):
    files = ["a/x.png", "b/x.png", "x-adapted.png"]
    write_images(tmp_path, files, size=32)
    gdalab.to_pil(gdalab.load_sample("cat", None)).save("cat é.JPG")
    Path("empty.jpg").touch()
    original_bytes = {name: Path(name).read_bytes() for name in files}
    arguments = ["--classifier=clip-b32", "--classes", 'cat, "$x^$, <b>"', "--out=.", "--json"]
    assert main(["adapt", "empty.jpg", "cat é.JPG", *files, *arguments]) == 1
    output = capsys.readouterr()
    failure, *results = json.loads(output.out)
    assert "empty.jpg" in failure["error"] and "empty.jpg" in output.err
    assert results[0]["after"]["label"] == "cat"
    assert len({result["adapted"] for result in results}) == 4
    assert all(Path(result["figure"]).exists() for result in results)
    assert {name: Path(name).read_bytes() for name in files} == original_bytes


@pytest.mark.real
def test_evaluate_writes_the_documented_columns(capsys):
    command = "evaluate --data samples --methods classical --corruptions mixed --out run"
    assert main(command.split()) == 0
    assert "regenerated, imagenet constants, JPEG 85" in capsys.readouterr().out
    table = pd.read_csv("run/predictions.csv")
    assert {"image", "shift", "method", "label", "prediction", "entropy"} <= set(table)
    assert len(table) == 10


@pytest.mark.parametrize(
    ("option", "has_images"), [("--seed=0", False), ("--examples", True), ("--no-examples", False)]
)
def test_evaluate_saves_images_only_on_request(monkeypatch, classifier, arrays, option, has_images):
    model = (classifier, {})
    monkeypatch.setattr("gdalab.cli.user_code.resolve_classifier_options", lambda _: model)
    command = "evaluate --methods classical --corruptions fog --order dirichlet:0.1 --out run"
    assert main([*command.split(), "--data", str(arrays), option]) == 0
    rows = gdalab.load_predictions("run")
    assert set(rows["order"]) == {"dirichlet:0.1"}
    assert rows.attrs["examples"] == has_images


@pytest.mark.parametrize(
    ("command", "expected_message"),
    [
        ("evaluate --data samples --corruptions fog --severity 0 --out run", "severity"),
        ("evaluate --data sample --out run", "Did you mean samples"),
        ("evaluate --data samples --limit 0 --out run", "limit"),
        ("adapt x.png --classifier clip-b33", "clip-b32"),
        ("demo --out file/directory", "Can't write"),
        ("bench --methods gad", "Did you mean gda"),
    ],
)
def test_invalid_input_prints_a_one_line_error(capsys, command, expected_message):
    Path("file").touch()
    assert main(command.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert expected_message in line


@pytest.mark.parametrize(
    ("option", "expected_message"),
    [("--severity=1,x", "expected integers, got '1,x'"), ("--mean=x", "expected numbers, got 'x'")],
)
def test_unparsable_option_exits_with_status_2(capsys, option, expected_message):
    with pytest.raises(SystemExit, match="2"):
        main(["evaluate", "--data=samples", "--out=run", option])
    (line,) = capsys.readouterr().err.splitlines()
    assert expected_message in line


def test_full_disk_leaves_no_partial_file(tmp_path, monkeypatch, capsys, classifier):
    def raise_disk_full(_):
        raise OSError(28, "No space left on device")

    write_images(tmp_path, ["x.png"])
    monkeypatch.setattr("gdalab.load_classifier", lambda *_, **__: classifier)
    monkeypatch.setattr("os.fsync", raise_disk_full)
    assert main("adapt x.png --method source --out out".split()) == 1
    assert "No space left" in capsys.readouterr().err and not list(Path("out").iterdir())


@pytest.mark.parametrize(
    ("loader", "name"),
    [("load_classifier", "resnet50"), ("load_classifier", "clip-b32"), ("load_prior", "small")],
)
def test_offline_error_names_the_missing_model(tmp_path, monkeypatch, loader, name):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(gdalab.GdalabError, match=rf"Can't load .*{name}.*HF_HOME"):
        getattr(gdalab, loader)(name)


def test_lab_keeps_edited_notebooks(monkeypatch):
    commands = []
    monkeypatch.setattr("subprocess.call", lambda command, cwd: commands.append(command) or 0)
    main(["lab"])
    edited = Path("gdalab-notebooks/01_start_here.ipynb")
    edited.write_text("mine")
    main(["lab", "--", "--no-browser"])
    assert edited.read_text() == "mine" and len(list(edited.parent.glob("*.ipynb"))) == 10
    assert commands[1][-2:] == ["jupyterlab", "--no-browser"]


def test_lab_updates_unedited_copies_and_adds_new_versions_of_edited_ones(monkeypatch):
    def write_notebook(path, source, outputs=()):
        Path(path).write_text(json.dumps({"cells": [{"source": source, "outputs": outputs}]}))

    course = [Path("ran.ipynb"), Path("edited.ipynb")]
    monkeypatch.setattr("gdalab.cli.commands._list_course_notebooks", lambda: course)
    monkeypatch.setattr("subprocess.call", lambda *_, **__: 0)
    for path in course:
        write_notebook(path, f"old {path}")
    main(["lab", "--dir", "mine"])
    write_notebook("mine/ran.ipynb", ["old ", "ran.ipynb"], ["a figure"])
    write_notebook("mine/edited.ipynb", "my answer")
    for path in course:
        write_notebook(path, f"new {path}")
    for _ in range(2):
        main(["lab", "--dir", "mine"])
    sources = {
        path.stem: json.loads(path.read_text())["cells"][0]["source"]
        for path in Path("mine").glob("*.ipynb")
    }
    new_stem = f"edited-{gdalab.__version__}"
    assert sources == {"ran": "new ran.ipynb", "edited": "my answer", new_stem: "new edited.ipynb"}


def test_bench_times_the_named_methods_without_downloads(monkeypatch, capsys):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", "empty-cache")
    monkeypatch.setattr("gdalab.cli.bench.MAX_BATCH_SIZE", 2)
    assert main("bench --random-weights --methods source,panda:beta=0.1".split()) == 0
    header, *rows = capsys.readouterr().out.splitlines()
    assert "random weights" in header
    assert [row.split()[0] for row in rows] == ["source", "panda:beta=0.1"]
    assert all(float(row.split()[1]) > 0 for row in rows)
