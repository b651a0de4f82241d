"""Samplers, unlabeled sources, resizing, linked directories and size limits."""

import itertools

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import random_images, tiny_network, write_images
from torch.utils import data
from torchvision import transforms as T
from torchvision.datasets import FakeData

from gdalab import GdalabError, corrupt, evaluate, load_dataset, load_image, to_pil
from gdalab.data.catalog import read_pil_images
from gdalab.utils.errors import GdalabWarning

X, Y = random_images(6, 12, 16), torch.arange(6) % 2
PAIRS = data.TensorDataset(X, Y)


def collate_items(items):
    return data.default_collate(items)


@pytest.mark.parametrize("collate_fn", [None, collate_items])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sampler": data.WeightedRandomSampler([1, 9] * 3, 2)}, "WeightedRandomSampler"),
        ({"sampler": data.RandomSampler(PAIRS, replacement=True)}, "RandomSampler"),
        ({"sampler": data.RandomSampler(PAIRS, num_samples=12)}, "RandomSampler.*repeats row"),
        ({"sampler": [0, 1, 0]}, "sampler.*repeats row 0"),
        ({"sampler": [0, 1, 0], "batch_size": None}, "sampler.*repeats row 0"),
        ({"batch_sampler": [[0, 1], [1, 2]]}, "sampler.*repeats row 1"),
        ({"sampler": range(10**12)}, "sampler.*yields 6"),
    ],
)
def test_sampler_that_repeats_or_weights_rows_is_named(options, message, collate_fn):
    with pytest.raises(GdalabError, match=message):
        load_dataset(data.DataLoader(PAIRS, collate_fn=collate_fn, **options))


@pytest.mark.parametrize("batch_size", [2, None])
def test_subset_sampler_selects_rows_and_keeps_its_generator(batch_size):
    generator = torch.Generator().manual_seed(0)
    state = generator.get_state()
    sampler = data.SubsetRandomSampler([4, 1, 3], generator)
    dataset = load_dataset(data.DataLoader(PAIRS, batch_size, sampler=sampler))
    assert dataset.images().equal(X[[1, 3, 4]]) and dataset.labels.tolist() == [1, 1, 0]
    assert generator.get_state().equal(state)


@pytest.mark.parametrize("combine", [torch.stack, tuple])
def test_ten_crop_is_named(combine):
    transform = T.Compose([T.ToTensor(), T.Normalize(0.5, 0.5), T.TenCrop(8), combine])
    with pytest.raises(GdalabError, match=r"10 images.*TenCrop"):
        evaluate(FakeData(2, (3, 12, 12), 4, transform), tiny_network(), "source")


@pytest.mark.parametrize("image", [X, X[0, 0], X[0].permute(1, 2, 0), X[0].byte(), X[0].numpy()])
def test_to_pil_rejects_anything_but_one_float_image(image):
    with pytest.raises(GdalabError, match=r"one float tensor \[3,H,W\]"):
        to_pil(image)


class BareImages(data.Dataset):
    transform = T.Normalize(0.5, 0.25)

    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        return self.transform(X[index])


class ImageStream(data.IterableDataset):
    def __iter__(self):
        return iter(X)


UNLABELED_SOURCES = {
    "paths": lambda paths: paths,
    "strings": lambda paths: tuple(map(str, paths)),
    "pandas column": lambda paths: pd.Series(map(str, paths), index=range(9, 15)),
    "PIL images": lambda paths: [to_pil(x) for x in X],
    "tensors": lambda paths: list(X),
    "dicts": lambda paths: [{"image": x} for x in X],
    "Dataset": lambda paths: BareImages(),
    "1-tuples": lambda paths: data.TensorDataset(X),
    "regression targets": lambda paths: data.TensorDataset(X, -X),
    "iterable": lambda paths: ImageStream(),
    "DataLoader": lambda paths: data.DataLoader(BareImages(), 4, shuffle=True),
    "iterable DataLoader": lambda paths: data.DataLoader(ImageStream(), 4),
    "list batches": lambda paths: data.DataLoader(list(X), 4, collate_fn=list),
    "collated pairs": lambda paths: data.DataLoader(PAIRS, 4, collate_fn=collate_items),
}


@pytest.mark.parametrize("source_name", UNLABELED_SOURCES)
def test_unlabeled_source_gives_the_images_of_a_directory(tmp_path, source_name):
    paths = [tmp_path / f"{index}.png" for index in range(len(X))]
    for x, path in zip(X, paths, strict=True):
        to_pil(x).save(path)
    source = UNLABELED_SOURCES[source_name](paths)
    assert read_pil_images(source, 12, 6, 6, seed=0) == read_pil_images(tmp_path, 12, 6, 6, seed=0)


def test_size_applies_to_a_loaded_dataset(tmp_path):
    write_images(tmp_path, ["n02124075/1.png", "n07920052/1.png"], 40)
    for source in (tmp_path, "samples", (X, Y), PAIRS):
        resized = load_dataset(load_dataset(source, size=4)[1:], size=10)
        assert resized.images().equal(load_dataset(source, size=10)[1:].images())
    with pytest.raises(GdalabError, match="size must be"):
        load_dataset(tmp_path, size=0)


def test_size_applies_to_released_corruptions(tmp_path):
    write_images(tmp_path, ["fog/1/n02124075/1.png"])
    dataset = load_dataset(load_dataset(tmp_path), size=8)
    assert dataset.make_corruption_reader("fog", 1)(0).shape == (1, 3, 8, 8)


@pytest.mark.parametrize("classes_are_links", [False, True])
def test_linked_class_directories_give_each_file_once(tmp_path, classes_are_links):
    files = ["a/1.png", "a/deep/2.png", "b/1.png", "c/1.png"]
    root = storage = write_images(tmp_path / "storage", files)
    for source, target in itertools.permutations("abc", 2):
        (storage / source / f"0{target}").symlink_to(storage / target)
    (storage / "c/parent").symlink_to(storage)
    (storage / "b/0deep").symlink_to(storage / "a/deep")
    if classes_are_links:
        root = tmp_path / "links"
        root.mkdir()
        for name in "abc":
            (root / name).symlink_to(storage / name)
    with pytest.warns(GdalabWarning, match=r"links.*\(8\)"):
        assert load_dataset(root).ids.tolist() == files


def test_oversized_array_is_rejected_before_conversion():
    pixels = np.broadcast_to(np.uint8(0), (10**6, 10**6, 3))  # 12 TB as floats
    for source in (pixels, pixels.T, torch.zeros(1).expand(1, 3, 10**6, 10**6)):
        with pytest.raises(GdalabError, match="limit of 250,000,000"):
            load_image(source)
    with pytest.raises(GdalabError, match="limit of 250,000,000"):
        load_dataset(([pixels], [0]))[0]


@pytest.mark.parametrize(
    ("name", "jpeg", "max_side"),
    [
        ("elastic_transform", False, 32_766),
        ("jpeg_compression", False, 65_500),
        ("fog", True, 65_500),
    ],
)
def test_corruption_accepts_sides_up_to_its_limit(name, jpeg, max_side):
    x = torch.full((1, 3, 2, max_side + 1), 0.5)
    assert corrupt(x[..., 1:], name, jpeg=jpeg).shape == (1, 3, 2, max_side)
    with pytest.raises(GdalabError, match=f"up to {max_side:,} px"):
        corrupt(x, name, jpeg=jpeg)


@pytest.mark.parametrize("source", [(X, Y), (list(X), Y), PAIRS])
def test_oversized_batch_is_rejected_before_any_result(source, tmp_path, monkeypatch):
    monkeypatch.setattr("gdalab.data.dataset.MAX_PIXELS", 5 * 12 * 16)
    with pytest.raises(GdalabError, match="batch of 6 images"):
        evaluate(source, tiny_network(), "bn", out=tmp_path)
    assert not list(tmp_path.iterdir())
    assert len(evaluate(source, tiny_network(), "bn", batch_size=5)) == 12
