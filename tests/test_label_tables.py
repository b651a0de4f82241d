"""A label table gives the labels that its author meant, or an error that names the cell."""

import numpy as np
import pytest
from conftest import tiny_network, write_images
from hypothesis import given
from hypothesis import strategies as st

from gdalab import GdalabError, load_classifier, load_dataset
from gdalab.data.classes import normalize_name
from gdalab.evaluation.labels import match_labels
from gdalab.utils.errors import GdalabWarning

FILES = ["0.png", "1.png", "2.png"]


def load_table(directory, text, files=FILES):
    (write_images(directory, files) / "labels.txt").write_text(text, encoding="utf-8")
    return load_dataset(directory / "labels.txt")


def load_labels(directory, labels):
    files = [f"{index}.png" for index in range(len(labels))]
    rows = "".join(f"{file};{label}\n" for file, label in zip(files, labels, strict=True))
    return load_table(directory, "file;label\n" + rows, files)


@pytest.mark.parametrize("delimiter", [",", ";", "\t", "|", " | ", " ", "   "])
@pytest.mark.parametrize("header", ["", "file{}label\n", "# path{}class\n", "Results\n"])
@pytest.mark.parametrize("files", [FILES, ["my photos/0.png", "1.png", "a b c.png"]])
def test_each_delimiter_and_header_gives_the_same_rows(tmp_path, delimiter, header, files):
    rows = "".join(f"{file}{delimiter}{2 - index}\n" for index, file in enumerate(files))
    dataset = load_table(tmp_path, header.format(delimiter) + rows, files)
    assert dataset.ids.tolist() == files and dataset.labels.tolist() == [2, 1, 0]


def test_space_delimited_columns_are_selected_by_name(tmp_path):
    dataset = load_table(tmp_path, "# id file label\n7 0.png b\n8 1.png a\n9 2.png b\n")
    assert dataset.labels.tolist() == [1, 0, 1]


def test_repeated_header_and_comments_are_skipped(tmp_path):
    text = "file,label\n0.png,1\n# second batch\nfile,label\n1.png,0\n"
    assert load_table(tmp_path, text).labels.tolist() == [1, 0]


@pytest.mark.parametrize("template", ["{:.18e}", "{:.2E}", "{:.3f}", "{},0", "+{}", "{}\u200b"])
def test_integer_labels_are_parsed_in_each_notation(tmp_path, template):
    dataset = load_labels(tmp_path, [template.format(label) for label in (11, 0, 2)])
    assert dataset.labels.tolist() == [11, 0, 2]


@pytest.mark.parametrize(
    "labels",
    [["2", "3", "K", "K"], ["09", "10", "11"], ["123456", "7"], ["0.5", "1.5", "1"]],
)
def test_numeric_class_names_stay_names(tmp_path, labels):
    assert load_labels(tmp_path, labels).classes == sorted(set(labels))


@pytest.mark.parametrize("cell", ["n/a", "NaN", "#N/A", "?", "l", "1.5", "-1"])
def test_stray_cell_among_integers_is_named(tmp_path, cell):
    with pytest.raises(GdalabError) as caught:
        load_labels(tmp_path, [0, cell, 1, 2])
    assert "Line 3" in str(caught.value) and f"{cell!r} for 1.png" in str(caught.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0.png,0\n1.png,NA\n2.png,NA", "Line 2.*'NA'"),
        ("0.png,0\n1.png,1\nTotal,2", "Line 3.*'Total'"),
        ('0.png,a\n1.png,"b\n2.png,a', "Line 2.*unclosed"),
        ("0.png,a\n1.png,dog, small", "Line 2.*Quote"),
        ("id,file,label\n0,0.png,\n1,1.png,", "Line 2.*without a file or a label"),
    ],
)
def test_invalid_row_is_named(tmp_path, text, message):
    with pytest.raises(GdalabError, match=message):
        load_table(tmp_path, text)


@given(st.sampled_from("\u200b\u200c\u200d\u200e\u2060\ufeff\xad\x7f\ufe0f"), st.integers(0, 8))
def test_invisible_character_does_not_change_a_name(character, index):
    name = "café\xa0olé"
    assert normalize_name(name[:index] + character + name[index:]) == "café olé"


def test_joiner_that_changes_glyphs_is_kept():
    assert normalize_name("\u0645\u06cc\u200c\u0634") == "\u0645\u06cc\u200c\u0634"


def test_labels_that_differ_in_invisible_characters_are_one_class(tmp_path):
    assert load_labels(tmp_path, ["a b", "a\xa0b", "\ufeffa  b\u200b"]).classes == ["a b"]


@pytest.mark.parametrize(
    ("labels", "classes", "expected"),
    [
        ([1, 2, 3], ["1", "2", "3"], [1, 2, 3]),
        ([1, 2, 2], ["1", "2", "3"], [1, 2, 3]),
        ([1, 2, 2], ["0", "1", "2"], [0, 1, 2]),
        ([10, 20, 30], ["30", "10", "20"], [30, 10, 20]),
    ],
)
def test_labels_without_zero_are_matched_to_numeric_classes(tmp_path, labels, classes, expected):
    classifier = load_classifier(tiny_network(3), classes)
    assert match_labels(classifier, load_labels(tmp_path, labels))[1].tolist() == expected


@pytest.mark.parametrize("classes", [None, ["x", "y", "z"]])
def test_labels_count_from_one_only_if_the_last_class_is_present(tmp_path, classes):
    classifier = load_classifier(tiny_network(3), classes)
    with pytest.warns(GdalabWarning, match="count from 1"):
        assert match_labels(classifier, load_labels(tmp_path, [1, 2, 3]))[1].tolist() == [1, 2, 3]
    np.savez(tmp_path / "set.npz", images=np.zeros((2, 8, 8, 3)), labels=[1, 2])
    for dataset in (load_labels(tmp_path, [1, 2, 2]), load_dataset(tmp_path / "set.npz")):
        with pytest.raises(GdalabError, match=r"1 to 2.*3 outputs.*from 0 or from 1"):
            match_labels(classifier, dataset)
    slice_without_zero = load_labels(tmp_path, [0, 1, 2])[1:]
    assert match_labels(classifier, slice_without_zero)[1].tolist() == [0, 1, 2]


def test_directories_that_count_from_one_are_ambiguous(tmp_path):
    dataset = load_dataset(write_images(tmp_path, ["1/a.png", "2/a.png"]))
    with pytest.raises(GdalabError, match="from 0 or from 1"):
        match_labels(load_classifier(tiny_network(3)), dataset)


def test_class_map_needs_no_entry_for_an_absent_zero(tmp_path):
    dataset, class_map = load_labels(tmp_path, [1, 2]), {"2": [5], "1": [7]}
    _, labels = match_labels(load_classifier(tiny_network(1000)), dataset, class_map)
    assert labels.tolist() == [2, 1]


@pytest.mark.parametrize(("directory", "prefix"), [("", "images/"), ("tables", "")])
def test_absolute_paths_become_relative_ids(tmp_path, directory, prefix):
    root = write_images(tmp_path / "images", ["a/1.png", "b/1.png"])
    dataset = load_table(tmp_path / directory, f"{root / 'a/1.png'},a\n{root / 'b/1.png'},b\n")
    assert dataset.ids.tolist() == [f"{prefix}a/1.png", f"{prefix}b/1.png"]
    assert dataset.images().equal(load_dataset(root).images())
