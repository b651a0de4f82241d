"""A run directory holds no image unless the user asks, and never an absolute path."""

import numpy as np
import pytest
from conftest import tiny_unet, write_images
from diffusers import DDPMPipeline, DDPMScheduler

import gdalab
from gdalab import GdalabError, evaluate, load_predictions, plot
from gdalab.evaluation import examples
from gdalab.evaluation.paths import shorten_names, strip_directories


class RunningOffset(gdalab.Method):
    """Its images depend on every earlier batch."""

    scope = "stream"

    def reset(self):
        self.batch_count = 0

    def adapt(self, x):
        self.batch_count += 1
        logits = self.classifier(x)
        return gdalab.Output(logits.roll(int(self.batch_count > 2), 1), x / self.batch_count)


@pytest.fixture
def run_evaluation(arrays, classifier, tmp_path):
    methods = {"offset": RunningOffset}
    return lambda **options: evaluate(
        arrays, classifier, methods, batch_size=4, out=tmp_path / "run", **options
    )


def get_figure_images(rows):
    axes = plot.changes(rows, "offset").axes
    return np.stack([image.get_array() for axis in axes for image in axis.images])


def clear_memory():
    """As a kernel restart does."""
    examples._cached_examples.clear()
    examples._pending_collectors.clear()


def test_default_examples_are_in_memory_only_and_survive_a_restart(run_evaluation, tmp_path):
    rows = run_evaluation()
    expected = get_figure_images(rows)
    clear_memory()
    assert np.array_equal(get_figure_images(run_evaluation()), expected)
    suffixes = {path.suffix for path in (tmp_path / "run").rglob("*") if path.is_file()}
    assert suffixes <= {".json", ".csv", ".lock"}
    assert not rows.attrs["examples"] and not load_predictions(tmp_path / "run").attrs["examples"]


def test_later_calls_save_and_delete_examples(run_evaluation, tmp_path):
    directory = tmp_path / "run"
    expected = get_figure_images(run_evaluation())
    clear_memory()
    run_evaluation(examples=True)
    run_evaluation()
    clear_memory()
    assert load_predictions(directory).attrs["examples"]
    assert np.array_equal(get_figure_images(directory), expected)

    (directory / "report.html").write_text("images")
    rows = run_evaluation(examples=False)
    assert not (directory / "examples").exists() and not (directory / "report.html").exists()
    assert not load_predictions(directory).attrs["examples"]
    with pytest.raises(GdalabError, match="no example images"):
        plot.changes(rows, "offset")


def test_an_edited_shift_replaces_saved_examples(run_evaluation, tmp_path):
    for factor in (1.0, 0.2):
        run_evaluation(corruptions={"dim": lambda x, _, factor=factor: factor * x}, examples=True)
    paths = list((tmp_path / "run").glob("examples/*/*.npz"))
    assert paths and all(np.load(path)["images"].max() <= 0.2 * 255 for path in paths)


def test_no_file_has_an_absolute_path_and_unreadable_images_are_stored(classifier, tmp_path):
    root = write_images(tmp_path / "secret project", ["a/1.png", "b/1.png", "b/2.png"])
    (root / "b/2.png").write_bytes(b"")
    (root / "set.csv").write_text(
        "file,label\n" + "".join(f"{path},{path.parent.name}\n" for path in root.glob("*/*.png"))
    )
    DDPMPipeline(tiny_unet(), DDPMScheduler()).save_pretrained(root / "prior")
    methods = [f"diffpure:steps=1:prior={root / 'prior'}"]
    evaluate(root / "set.csv", classifier, methods, out=tmp_path / "run")
    for path in (tmp_path / "run").rglob("*.*"):
        assert (
            b"secret" not in path.read_bytes() and tmp_path.name.encode() not in path.read_bytes()
        )
    rows = load_predictions(tmp_path / "run")
    assert set(rows["image"]) == {"a/1.png", "b/1.png"}
    (message,) = rows.attrs["unreadable"]
    assert message.startswith("Can't read b/2.png: ")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("gda:prior=/home/a b/prior:steps=2", "gda:prior=prior:steps=2"),
        ("gda:prior=/home/me/prior/", "gda:prior=prior/"),
        (r"auto:clean=C:\Users\Jo Doe\clean", "auto:clean=clean"),
        (r"auto:clean=\\server\share\clean", "auto:clean=clean"),
        ("hf:/models/vit", "hf:vit"),
        ("No such file: '/home/o'neil/x (1)/a.png'", "No such file: 'a.png'"),
        ("hf:google/vit", "hf:google/vit"),
        ("gda:prior=./priors/mine", "gda:prior=./priors/mine"),
        ("tent / bn, 1/2", "tent / bn, 1/2"),
    ],
)
def test_only_absolute_paths_are_shortened(text, expected):
    assert strip_directories(text) == expected


def test_paths_with_one_last_component_keep_distinct_names():
    names = ["gda:prior=/home/me/a/prior", "gda:prior=/home/me/b/prior"]
    assert sorted(shorten_names(names).values()) == ["gda:prior=a/prior", "gda:prior=b/prior"]
