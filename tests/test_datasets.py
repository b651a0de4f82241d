import hashlib
import io
import json
import pickle
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
import torch
from conftest import random_images, tiny_network, write_images
from hypothesis import given
from hypothesis import strategies as st
from torchvision.datasets import CIFAR10

from gdalab import GdalabError, evaluate, load_classifier, load_dataset, load_image
from gdalab.data import catalog
from gdalab.data.arrays import make_array_dataset
from gdalab.data.classes import get_imagenet_names, read_subset_wnids
from gdalab.evaluation.labels import match_labels
from gdalab.utils.download import RemoteFile


@pytest.fixture(scope="module")
def imagenet_model():
    return load_classifier(tiny_network(1000), get_imagenet_names())


def test_hidden_system_and_non_image_files_are_ignored(tmp_path):
    image_paths = ["a/1.PNG", "a/trip/é 2.jpeg", "b/3.webp"]
    write_images(
        tmp_path,
        [
            *image_paths,
            ".ipynb_checkpoints/x.png",
            "a/._1.png",
            "__MACOSX/a/1.png",
            "b/.thumbs/3.png",
        ],
    )
    for name in (".DS_Store", "a/Thumbs.db", "b/notes.txt"):
        (tmp_path / name).write_text("junk")
    (tmp_path / "empty").mkdir()
    (tmp_path / "a/loop").symlink_to(tmp_path)
    dataset = load_dataset(tmp_path)
    assert dataset.ids.tolist() == image_paths
    assert dataset.classes == ["a", "b"]
    assert dataset.labels.tolist() == [0, 0, 1]
    assert torch.equal(dataset[0][0], load_image(tmp_path / image_paths[0], None)[0])


def test_wnids_keep_their_imagenet_index(tmp_path, imagenet_model):
    dataset = load_dataset(write_images(tmp_path, ["n02124075/1.png", "n07920052/1.png"]))
    assert dataset.labels.tolist() == [285, 967]
    assert len(match_labels(imagenet_model, dataset)[0].classes) == 1000


def test_imagenet_r_is_masked(tmp_path, imagenet_model):
    root = write_images(tmp_path / "imagenet-r", ["n01443537/1.jpg", "n12267677/1.jpg"])
    dataset, rows = load_dataset(root), evaluate(root, imagenet_model, "source")
    assert len(dataset.scored_classes) == 200 and sorted(rows["label"]) == [1, 988]
    top_indices = imagenet_model(dataset.images())[:, dataset.scored_classes].argmax(1)
    assert rows.sort_values("image")["prediction"].tolist() == [
        dataset.scored_classes[index] for index in top_indices
    ]


def test_imagenet_r_classes_match_published_list(shared_data):
    assert sorted(read_subset_wnids("imagenet-r")) == sorted(
        (shared_data / "imagenet_r_wnids.txt").read_text().split()
    )


def test_imagenet_c_files_are_read_unmodified(tmp_path, imagenet_model):
    files = [f"{prefix}/n02124075/1.JPEG" for prefix in ("fog/1", "fog/5", "snow/1", "snow/5")]
    root = write_images(tmp_path, files, size=224)
    assert torch.equal(
        load_dataset(root).make_corruption_reader("snow", 5)(0), load_image(root / files[3], None)
    )
    assert evaluate(root, imagenet_model, "source", "fog").attrs["origin"] == "released files"
    for corruptions, message in (
        ("none", "corrupted images only"),
        ("all", "no files for gaussian_noise"),
    ):
        with pytest.raises(GdalabError, match=message):
            evaluate(root, imagenet_model, "source", corruptions)


def test_cifar_c_array_is_split_into_five_severities(tmp_path):
    stack = np.random.default_rng(0).integers(256, size=(15, 32, 32, 3), dtype=np.uint8)
    np.save(tmp_path / "fog.npy", stack)
    np.save(tmp_path / "labels.npy", np.tile([3, 8, 0], 5).astype(np.uint8))
    dataset = load_dataset(tmp_path)
    assert [dataset.classes[label] for label in dataset.labels] == ["cat", "ship", "airplane"]
    assert torch.equal(dataset.make_corruption_reader("fog", 4)(1), load_image(stack[10], None))


@given(st.lists(st.integers(2, 30), min_size=2, max_size=6), st.integers(1, 60), st.integers(0, 9))
def test_sample_stratifies_sorted_dataset(class_sizes, limit, seed):
    labels = np.repeat(np.arange(len(class_sizes)), class_sizes)
    dataset = make_array_dataset(
        "set", np.zeros((len(labels), 2, 2, 3), np.uint8), labels, None, None
    )
    sample = dataset.sample(limit, seed)
    assert len(set(sample.ids)) == min(limit, len(labels))
    assert sample.ids.tolist() == dataset.sample(limit, seed).ids.tolist()
    expected = np.array(class_sizes) * len(sample) / len(labels)
    assert np.abs(np.bincount(sample.labels, minlength=len(class_sizes)) - expected).max() < 3


def test_sample_takes_prefix_of_unsorted_dataset(arrays):
    assert load_dataset(f"{arrays}[4:]").sample(3).ids.tolist() == ["4", "5", "6"]


def test_labels_are_matched_by_name_or_rejected(tmp_path, classifier, clip, imagenet_model):
    dataset = load_dataset(write_images(tmp_path / "set", ["b/1.png", "d/1.png"]))
    assert match_labels(classifier, dataset)[1].tolist() == [2, 0, 3, 1]
    with pytest.raises(GdalabError, match="--class-map"):
        match_labels(imagenet_model, dataset)
    (tmp_path / "map.json").write_text(json.dumps({"d": [5], "b": [1, 2]}), encoding="utf-8-sig")
    grouped, labels = match_labels(imagenet_model, dataset, tmp_path / "map.json")
    assert grouped.classes == ["d", "b"] and labels.tolist() == [1, 0]
    with pytest.raises(GdalabError, match="no class 'b'"):
        match_labels(clip.with_classes(["x", "d"]), dataset)
    with pytest.raises(GdalabError, match="bare numbers"):
        match_labels(clip, load_dataset(write_images(tmp_path / "numbers", ["0/1.png", "1/1.png"])))


def test_load_dataset_rejects_invalid_source(tmp_path):
    np.savez(tmp_path / "objects.npz", images=np.array([{}]), labels=[0])
    np.savez(tmp_path / "labels.npz", images=random_images(2).numpy(), labels=[0, -1])
    cases = {
        tmp_path / "objects.npz": "pickle",
        tmp_path / "labels.npz": "integers from 0",
        write_images(tmp_path / "splits", ["train/a/1.png", "val/a/1.png"]): "splits",
        write_images(tmp_path / "flat", ["1.png"]): "class directories",
        "cifar1O": "Did you mean cifar10",
        "cifar10-c": "2.9 GB.*--download",
        "imagenet-sketch": "extract it",
    }
    for source, message in cases.items():
        with pytest.raises(GdalabError, match=message):
            load_dataset(source)


@pytest.fixture
def serve_file(monkeypatch, tmp_path):
    """Serve one file on loopback, optionally truncated to `byte_limit` bytes."""
    monkeypatch.delenv("GDALAB_OFFLINE")
    monkeypatch.setenv("GDALAB_DATA", str(tmp_path / "data"))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Length", str(len(server.body)))
            self.end_headers()
            self.wfile.write(server.body[: server.byte_limit])

    def set_response(body, byte_limit=None):
        server.body, server.byte_limit = body, byte_limit
        return RemoteFile(
            f"http://127.0.0.1:{server.server_port}/set.tar", f"md5:{hashlib.md5(body).hexdigest()}"
        )

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield set_response
        server.shutdown()


def make_tar_archive(files):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def test_large_dataset_downloads_with_download_flag(serve_file, tmp_path, monkeypatch):
    image_bytes = (write_images(tmp_path, ["1.jpg"]) / "1.jpg").read_bytes()
    remote = serve_file(make_tar_archive({"imagenet-r/n01443537/1.jpg": image_bytes}))
    monkeypatch.setitem(
        catalog.CATALOG, "imagenet-r", catalog.CatalogEntry("imagenet-r", remote, 2.2)
    )
    assert load_dataset("imagenet-r", download=True).labels.tolist() == [1]
    assert len(load_dataset("imagenet-r")) == 1


def test_cifar_downloads_on_first_use(serve_file, monkeypatch):
    files = {
        "test_batch": pickle.dumps({"data": np.full((2, 3072), 51, np.uint8), "labels": [1, 0]}),
        "batches.meta": pickle.dumps({"label_names": ["x", "y"]}),
    }
    md5 = {name: hashlib.md5(content).hexdigest() for name, content in files.items()}
    monkeypatch.setattr(CIFAR10, "train_list", [])
    monkeypatch.setattr(CIFAR10, "test_list", [["test_batch", md5["test_batch"]]])
    monkeypatch.setitem(CIFAR10.meta, "md5", md5["batches.meta"])
    remote = serve_file(
        make_tar_archive(
            {f"{CIFAR10.base_folder}/{name}": content for name, content in files.items()}
        )
    )
    monkeypatch.setitem(
        catalog.CATALOG, "cifar10", catalog.CatalogEntry(CIFAR10.base_folder, remote)
    )
    image, label = load_dataset("cifar10")[0]
    assert label == 1 and torch.equal(image, torch.full((3, 32, 32), 0.2))


def test_archive_extraction_rejects_path_traversal(serve_file, tmp_path, monkeypatch):
    remote = serve_file(make_tar_archive({"set/a/1.png": b"", "../../escaped": b""}))
    monkeypatch.setitem(catalog.CATALOG, "imagenette", catalog.CatalogEntry("set", remote))
    with pytest.raises(GdalabError, match="Can't extract"):
        load_dataset("imagenette")
    assert {path.name for path in tmp_path.rglob("*")} == {"data", "set.tar", ".set.tar.lock"}
