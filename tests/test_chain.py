"""Chains of the form "A+B"."""

import pytest
import torch
from conftest import random_images

import gdalab
from gdalab import method
from gdalab.registry import get_method_names

X = random_images(16)


@pytest.mark.parametrize("second_name", ["source", "tent:rate=0.01", "tent+panda", "classical+bn"])
def test_chain_equals_its_methods_in_sequence(classifier, prior, second_name):
    chain = method(f"dda:steps=2+{second_name}", classifier, prior=prior, seed=4)
    first = method("dda:steps=2", classifier, prior=prior, seed=4)
    second = method(second_name, classifier, seed=4)
    for x in (X, X.flip(2)):
        expected, output = second(first(x).images), chain(x)
        assert torch.equal(output.logits, expected.logits)
        assert torch.equal(output.images, expected.images)


@pytest.mark.parametrize(
    ("name", "expected_scope"),
    [("classical+zero", "image"), ("classical+bn", "batch"), ("classical+tent", "stream")],
)
def test_chain_has_the_wider_scope(classifier, name, expected_scope):
    chain = method(name, classifier)
    assert chain.get_scope() == chain.scope == expected_scope


@pytest.mark.parametrize(
    ("name", "keywords", "expected"),
    [
        ("unguided:views=3+memo:views=5", {}, {"first.views": 3, "second.views": 5}),
        ("unguided+memo:views=5", {"views": 3}, {"first.views": 3, "second.views": 5}),
        ("unguided+memo", {"views": 3}, {"first.views": 3, "second.views": 3}),
        ("dda+tent:steps=3", {"rate": 0.5}, {"first.steps": 3, "second.rate": 0.5}),
        ("dda:weight=1e+2+tent:rate=1e+0", {}, {"first.weight": 100, "second.rate": 1}),
        ("dda+tent:rate=0.5+panda:beta=1", {}, {"second.rate": 0.5, "second.beta": 1}),
        ("dda:seed=7+tent", {"seed": 2}, {"first.seed": 7, "seed": 2}),
    ],
)
def test_settings_reach_their_side(classifier, prior, name, keywords, expected):
    settings = method(name, classifier, prior=prior, **keywords).describe()
    assert {key: settings[key] for key in expected} == expected


def test_assigned_seed_reaches_every_part(classifier, prior):
    name = "dda:steps=2+deyo+panda"
    chain = method(name, classifier, prior=prior)
    expected = method(name, classifier, prior=prior, seed=3)
    unseeded_settings = chain.describe()
    chain.seed = 3
    assert chain.describe() == expected.describe() == unseeded_settings | {"seed": 3}
    assert torch.equal(chain(X).logits, expected(X).logits)


def test_evaluate_runs_a_chain(classifier, arrays):
    name = "classical+tent:rate=0.01"
    rows = gdalab.evaluate(arrays, classifier, name, batch_size=24, progress=False)
    logits = method(name, classifier)(gdalab.load_dataset(arrays).images()).logits
    entropies = sorted(rows[rows["method"] == name]["entropy"])
    assert entropies == pytest.approx(sorted(gdalab.entropy(logits).tolist()), abs=1e-3)


def test_method_names_ignore_plus_signs_in_values():
    name = "svp:clean=a+b/c:radius=1e+0+tent:rate=0.1+panda"
    assert get_method_names(name) == ["svp", "tent", "panda"]
