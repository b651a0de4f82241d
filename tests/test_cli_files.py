"""What `adapt` and `restore` do with files: patterns, concurrency, resuming and failed writes."""

import csv
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import random_images, tiny_network, write_images
from PIL import ExifTags, Image, ImageOps

import gdalab
from gdalab.cli import adapt, main
from gdalab.cli.files import open_journal
from gdalab.gradcam import CamExplainer
from gdalab.utils.io import write_new_files

NETWORK_SOURCE = """
import json
from torch import nn

SCALE = json.load(open("scale.json"))

class Net(nn.Sequential):
    def forward(self, x):
        return SCALE * super().forward(x)

def build():
    layers = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(2)]
    return Net(*layers, nn.Flatten(), nn.Linear(32, 4))
"""
ADAPT = "adapt photos --classifier net.py:build --no-figures --csv rows.csv --method".split()


@pytest.fixture(autouse=True)
def write_inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(adapt, "BATCH_SIZE", 3)
    monkeypatch.setattr(adapt, "MAX_PER_IMAGE_BATCH_SIZE", 3)
    Path("net.py").write_text(NETWORK_SOURCE)
    Path("scale.json").write_text("9")
    write_images(Path("photos"), [f"{index}.png" for index in range(9)])


def run_command(*arguments):
    """Run a command that imports net.py afresh, as a new process would."""
    try:
        return main(arguments)
    finally:
        sys.modules.pop("net", None)


def run_until_file(monkeypatch, name, *arguments):
    def write_or_interrupt(directory, stem, contents):
        if stem == name:
            raise KeyboardInterrupt
        return write_new_files(directory, stem, contents)

    with monkeypatch.context() as patch:
        patch.setattr(adapt, "write_new_files", write_or_interrupt)
        assert run_command(*arguments) == 130


def read_rows():
    with open("rows.csv", encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def read_tree(directory):
    paths = [path for path in Path(directory).rglob("[!.]*") if path.is_file()]
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def run_in_process(*arguments, setup="", **variables):
    code = f"{setup}\nimport sys, gdalab.cli\nsys.exit(gdalab.cli.main())"
    command = [sys.executable, "-c", code, *arguments]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


@pytest.mark.parametrize("method", ["source", "bn", "tent:rate=0.1"])  # each scope
def test_resumed_csv_equals_an_uninterrupted_one(monkeypatch, capsys, method):
    assert run_command(*ADAPT, method, "--json") == 0
    expected_json, expected_csv = capsys.readouterr().out, Path("rows.csv").read_bytes()
    Path("gdalab-output").rename("expected")
    Path("rows.csv").unlink()

    run_until_file(monkeypatch, "4", *ADAPT, method)
    assert len(read_rows()) == 4
    os.truncate("rows.csv", Path("rows.csv").stat().st_size - 9)  # as after a power failure
    assert run_command(*ADAPT, method, "--json") == 0
    assert capsys.readouterr().out == expected_json
    assert Path("rows.csv").read_bytes() == expected_csv
    assert read_tree("gdalab-output") == read_tree("expected")
    assert read_rows()[8]["adapted"] == str(Path("gdalab-output/8-adapted.png"))


def test_resumed_csv_reads_only_incomplete_batches_and_accepts_new_files(monkeypatch):
    run_until_file(monkeypatch, "6", *ADAPT, "source")
    write_images(Path("photos"), ["9.png"])
    names, load_pil_image = [], adapt.load_pil_image
    monkeypatch.setattr(
        adapt, "load_pil_image", lambda file: names.append(Path(file).stem) or load_pil_image(file)
    )
    assert run_command(*ADAPT, "source") == 0
    assert names == list("6789") and len(read_rows()) == 10


def replace_text(path, old, new):
    Path(path).write_bytes(Path(path).read_bytes().replace(old.encode(), new.encode()))


@pytest.mark.parametrize(
    ("change", "options", "cause"),
    [
        (None, "--method source", "method changed"),
        (None, "--seed 1", "method changed"),
        (None, "--classes a,b,c,d", "classifier changed"),
        (None, "--size 12", "classifier changed"),
        (None, "--out other", "options changed"),
        (lambda: replace_text("net.py", "SCALE *", "SCALE +"), "", "classifier changed"),
        (lambda: Path("scale.json").write_text("2"), "", "classifier changed"),
        (lambda: Image.new("RGB", (16, 16)).save("photos/5.png"), "", "input files changed"),
        (lambda: Path("gdalab-output/0-adapted.png").unlink(), "", "0-adapted.png changed"),
        (lambda: replace_text("rows.csv", "label", "class"), "", "edited"),
    ],
)
def test_csv_is_not_resumed_after_a_change(monkeypatch, capsys, change, options, cause):
    run_until_file(monkeypatch, "4", *ADAPT, "bn")
    if change:
        change()
    content = Path("rows.csv").read_bytes()
    assert run_command(*ADAPT, "bn", *options.split()) == 1
    assert cause in capsys.readouterr().err and Path("rows.csv").read_bytes() == content


def test_row_of_a_changed_image_is_not_reused(capsys):
    assert run_command(*ADAPT, "source") == 0
    Image.new("RGB", (16, 16)).save("photos/2.png")
    assert run_command(*ADAPT, "source") == 1 and "2.png changed" in capsys.readouterr().err


def test_csv_in_use_is_refused(capsys):
    with open_journal(Path(".rows.csv.journal")):
        assert run_command(*ADAPT, "source") == 1
    assert "Another gdalab process" in capsys.readouterr().err


def test_concurrent_writers_overwrite_nothing():
    def write_pair(index):
        return write_new_files(Path("photos"), "x", {".a": b"%d" % index, ".b": b"%d" % index})

    with ThreadPoolExecutor(8) as pool:
        pairs = list(pool.map(write_pair, range(80)))
    contents = [[int(path.read_bytes()) for path in pair] for pair in pairs]
    assert contents == [[index, index] for index in range(80)]


def test_patterns_are_expanded_and_a_pattern_without_matches_is_reported(capsys):
    write_images(Path("trip [1]"), ["b.jpg", "a.jpg", "c.png"])
    options = "--classifier net.py:build --method source --no-pictures --json".split()
    assert run_command("adapt", "trip [1]/*.jpg", "*.gif", *options) == 1
    *results, failure = json.loads(capsys.readouterr().out)
    assert [Path(result["file"]).name for result in results] == ["a.jpg", "b.jpg"]
    assert "*.gif" in failure["error"]


def test_output_in_a_legacy_encoding_accepts_any_file_name():
    write_images(Path(), ["猫.png"])
    command = "adapt 猫.png --classifier net.py:build --method source --no-pictures".split()
    result = run_in_process(*command, PYTHONIOENCODING="cp1252")
    assert result.returncode == 0 and result.stdout.startswith(r"\u732b.png: "), result.stderr


@pytest.fixture
def limit_file_size():
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def run_with_limit(byte_count, *arguments):
        resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, limits[1]))
        try:
            return run_command(*arguments)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    return run_with_limit


def test_failed_write_leaves_no_partial_row(limit_file_size, capsys):
    names = ",".join(letter * 3000 for letter in "abcd")
    command = [*ADAPT, "source", "--no-pictures", "--classes", names]
    assert limit_file_size(50_000, *command) == 1
    assert capsys.readouterr().err.splitlines()[-1].startswith("gdalab: Can't")
    assert 0 < len(read_rows()) < 9 and Path("rows.csv").read_bytes().endswith(b"\r\n")
    assert run_command(*command) == 0 and len(read_rows()) == 9


def test_train_prior_at_a_file_size_limit_prints_one_line(limit_file_size, monkeypatch, capsys):
    write_images(Path("photos"), [f"{index}.png" for index in range(12)])
    monkeypatch.setattr("gdalab.training.train.CHECKPOINT_SECONDS", 0)
    assert limit_file_size(50_000, *"train-prior photos --out prior --steps 2".split()) == 1
    assert "File too large: 'prior" in capsys.readouterr().err.splitlines()[-1]
    assert not list(Path("prior").glob(".*.partial"))


def test_figures_cost_no_network_pass_for_unchanged_images():
    classifier = gdalab.load_classifier(tiny_network())
    batch_sizes = []
    classifier.encoder.register_forward_pre_hook(lambda _, args: batch_sizes.append(len(args[0])))
    files = ["photos/0.png", "photos/1.png", "photos/2.png"]
    method = gdalab.method("source", classifier)
    image_counts = []
    for save_figures in (False, True):
        batch_sizes.clear()
        list(adapt.adapt_files(files, classifier, method, None, Path(), save_figures))
        image_counts.append(sum(batch_sizes))
    assert image_counts == [6, 7]  # one image selects the layer


def test_cached_heatmaps_equal_uncached_ones(classifier):
    x = random_images(2)[[0, 1, 0, 0, 1]]
    targets = [None, None, 1, 2, int(classifier(x)[1].argmax())]
    expected = CamExplainer(classifier)(x, targets)
    actual = adapt._CachingExplainer(classifier)(x, targets)
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)


@pytest.fixture
def restore(monkeypatch):
    """Run `gdalab restore` with inversion as the restoration. `calls` lists its input shapes."""

    def invert(x, prior):
        run_restore.calls.append(x.shape)
        return 1 - x

    def run_restore(*arguments):
        run_restore.calls = []
        return main(["restore", "--prior", "photo", *arguments])

    monkeypatch.setattr(gdalab, "restore_images", invert)
    return run_restore


@pytest.mark.parametrize(
    ("name", "mode", "tolerance"),
    [
        ("a.png", "RGBA", 0),
        ("a.png", "LA", 0),
        ("a.png", "L", 0),
        ("a.tif", "RGB", 0),
        ("a.bmp", "RGB", 0),
        ("a.JPG", "RGB", 2),
        ("a.webp", "RGBA", 6),
        ("a.heic", "RGB", 6),
    ],
)
def test_restore_keeps_name_format_size_and_alpha(restore, name, mode, tolerance):
    image = gdalab.to_pil(random_images(1, 40, 70)).convert(mode)
    if "A" in mode:
        image.putalpha(Image.linear_gradient("L").resize(image.size))
    Path("in/é/b").mkdir(parents=True)
    image.save(Path("in/é/b", name))
    assert restore("in", "--out", "out") == 0
    with Image.open(Path("in/é/b", name)) as source, Image.open(Path("out/é/b", name)) as output:
        assert (output.format, output.mode, output.size) == (source.format, mode, (70, 40))
        inverted = np.asarray(ImageOps.invert(source.convert("RGB")), float)
        assert np.abs(np.asarray(output.convert("RGB")) - inverted).mean() <= tolerance
        if "A" in mode:
            assert output.getchannel("A").tobytes() == source.getchannel("A").tobytes()


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tif", "a.webp", "a.heic", "a.avif"])
def test_restored_image_has_the_orientation_of_its_input(restore, name):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    gdalab.to_pil(random_images(1, 40, 70)).save(name, exif=exif.tobytes())
    assert restore(name, "--out", "out") == 0
    expected = 1 - gdalab.load_image(name, None)
    assert expected.shape[2:] == (70, 40)
    assert (gdalab.load_image(f"out/{name}", None) - expected).abs().mean() < 0.03


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_restore_keeps_16_bits(restore, name):
    pixels = np.arange(1200, dtype=np.uint16).reshape(30, 40) * 53
    Image.fromarray(pixels).save(name)
    assert restore(name, "--out", "out") == 0
    np.testing.assert_array_equal(Image.open(f"out/{name}"), 65535 - pixels)


def test_restore_reports_unreadable_files_and_continues(restore, capsys):
    Path("photos/0.png").write_bytes(Path("photos/0.png").read_bytes()[:60])
    frames = [Image.new("RGB", (8, 8), color) for color in ("red", "blue")]
    frames[0].save("photos/1.gif", save_all=True, append_images=frames[1:])
    assert restore("photos", "absent.png", "--out", "out") == 1
    output = capsys.readouterr()
    assert "3 failed, 8 restored" in output.out and len(read_tree("out")) == 8
    assert all(text in output.err for text in ("0.png", "several frames", "absent.png"))


def test_restore_repeats_only_missing_and_outdated_files(restore):
    assert restore("photos", "--out", "photos/out") == 0
    Path("photos/out/1.png").unlink()
    Image.new("RGB", (5, 4)).save("photos/2.png")
    assert restore("photos", "--out", "photos/out") == 0 and len(restore.calls) == 2
    assert Image.open("photos/out/2.png").getcolors() == [(20, (255, 255, 255))]
    assert restore("photos", "--out", "photos/out", "--precision", "fp16") == 0
    assert len(restore.calls) == len(read_tree("photos/out")) == 9


@pytest.mark.parametrize(
    "arguments",
    [
        "photos --out photos",
        "photos/0.png --out photos/../photos",
        "photos --out link",
        "photos --out linked-files",
        "linked-files --out photos",
        "photos/photos --out photos",
        "photos/0.png photos/photos/0.png --out out",
    ],
)
def test_restore_never_overwrites_an_input(restore, arguments):
    write_images(Path("photos/photos"), ["0.png"], size=8)
    Path("link").symlink_to("photos")
    Path("linked-files").mkdir()
    Path("linked-files/0.png").symlink_to("../photos/0.png")
    original = read_tree("photos")
    assert restore(*arguments.split()) == 1
    assert read_tree("photos") == original and Path("linked-files/0.png").is_symlink()


def test_restore_keeps_edited_outputs_and_outputs_of_other_inputs(restore):
    assert restore("photos", "--out", "out") == 0
    Path("out/1.png").write_text("edited")
    write_images(Path("others"), ["0.png"], size=8)
    original = read_tree("out")
    assert restore("photos", "--out", "out") == restore("others", "--out", "out") == 1
    assert read_tree("out") == original


def test_restore_with_a_trained_prior_matches_restore_images(capsys):
    write_images(Path("clean"), [f"{index}.png" for index in range(12)], size=32)
    assert main("train-prior clean --out prior --degrade --steps 2 --batch-size 2".split()) == 0
    assert not Path("prior/preview.png").exists()
    gdalab.to_pil(random_images(1, 37, 50)).save("odd.png")
    for status in ("1 restored", "1 up to date"):
        assert main("restore odd.png --out out --prior prior".split()) == 0
        assert status in capsys.readouterr().out
    expected = gdalab.restore_images(gdalab.load_image("odd.png", None), "prior")
    torch.testing.assert_close(gdalab.load_image("out/odd.png", None), expected, atol=3e-3, rtol=0)
    assert main("restore photos --out out --prior photo".split()) == 1
    assert capsys.readouterr().err.count("degrade=True") == 1
