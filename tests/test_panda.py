import math
import pickle

import numpy as np
import pytest
import torch
from conftest import random_images
from hypothesis import given
from hypothesis import strategies as st

import gdalab
from gdalab import Panda, load_classifier
from gdalab.panda import make_collages


def test_the_offset_is_the_papers(clip):
    x, panda = random_images(20), Panda(clip, beta=0.6)
    offset = 0.6 * clip.encoder(panda.negatives(x)).mean(0)
    torch.testing.assert_close(panda.offset(x), offset)
    torch.testing.assert_close(
        panda(x).logits, 100 * (clip.encoder(x) - offset) @ clip.head.embeddings.T
    )


def test_a_timm_model_is_offset_before_its_head():
    model, x = load_classifier("resnet10t", size=32, pretrained=False), random_images(10, 32)
    panda = Panda(model)
    torch.testing.assert_close(
        model(x) - panda(x).logits, (model.head.weight @ panda.offset(x)).expand(10, -1)
    )


def test_each_shuffle_moves_the_documented_patches():
    x = (
        torch.arange(5 * 9.0)
        .view(5, 1, 3, 3)
        .repeat_interleave(2, 2)
        .repeat_interleave(2, 3)
        .expand(-1, 3, -1, -1)
    )
    pooled, positional = (
        make_collages(x, 5, 2, kind, np.random.default_rng(0)) for kind in ("pooled", "positional")
    )
    assert torch.equal(pooled.flatten().sort().values, x.flatten().sort().values)
    assert torch.equal(pooled[..., ::2, ::2], pooled[..., 1::2, 1::2]) and not torch.equal(
        pooled % 9, x % 9
    )
    assert torch.equal(positional % 9, x % 9) and not torch.equal(positional, x)
    within = make_collages(x, 5, 2, "within", np.random.default_rng(0))
    sources = x[within[:, 0, 0, 0].long() // 9]
    assert torch.equal(within.flatten(1).sort().values, sources.flatten(1).sort().values)
    assert not torch.equal(within, sources) and len(sources.unique()) == 45


@given(
    st.integers(1, 31),
    st.integers(8, 70),
    st.integers(8, 70),
    st.sampled_from(["pooled", "positional"]),
)
def test_any_batch_size_and_image_size_work(classifier, count, height, width, shuffle):
    x, panda = random_images(count, height, width), Panda(classifier, shuffle=shuffle)
    assert panda.negatives(x).shape == (math.ceil(count / 10), 3, height, width)
    assert torch.equal(panda(x).logits, classifier(x)) == (count == 1)


def test_tent_with_panda_encodes_twice(clip):
    method, rows = gdalab.method("tent+panda", clip), []
    method.inner.classifier.encoder.network.register_forward_hook(
        lambda _, __, out: rows.append(len(out))
    )
    method(random_images(30))
    assert sum(rows) == 2 * (30 + 3)


@pytest.mark.real
def test_panda_lowers_clips_bias(shared_data):
    rows = gdalab.evaluate(
        "cifar10", "clip-b32", "panda", "gaussian_noise", limit=100, progress=False
    )
    source, panda = gdalab.summarize(rows).itertuples()
    assert panda.prediction_bias < source.prediction_bias and panda.gain > 0


def test_seed_reaches_the_inner_method_unless_it_has_its_own(classifier):
    deyo = gdalab.METHODS["deyo"]
    panda = Panda(classifier, seed=3, method=deyo)
    assert panda.describe()["seed"] == panda.inner.seed == 3
    panda = Panda(classifier, method=lambda model: deyo(model, seed=5))
    panda.seed = 3
    assert (panda.describe()["seed"], panda.describe()["method_seed"]) == (3, 5)


def test_a_factory_gets_each_seed_of_a_run(classifier, arrays):
    def compute_entropies(spec):
        methods = {"combined": spec}
        rows = gdalab.evaluate(arrays, classifier, methods, seed=[1, 2], progress=False)
        return rows.query("method == 'combined'")["entropy"].tolist()

    name = "zero+panda:views=3:share=1"
    assert compute_entropies(lambda model: gdalab.method(name, model)) == compute_entropies(name)


def test_a_pickle_holds_no_negative_image_and_no_factory(classifier):
    panda = Panda(classifier, method=lambda model: gdalab.method("tent", model))
    initial_size = len(pickle.dumps(panda))
    x = random_images(1, 128)
    panda(x)
    assert len(pickle.dumps(panda)) - initial_size < x.numel()
