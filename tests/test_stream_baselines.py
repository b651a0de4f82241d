"""ROID, CoTTA and LAME against plain implementations of their update rules."""

import numpy as np
import pytest
import torch
from conftest import random_images, tiny_network
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from gdalab import method
from gdalab.baselines.jitter import jitter_batch
from gdalab.baselines.roid import correct_prior

BATCHES = random_images(48).split(16)


def mirror_batch(x, *_):
    return x.flip(3)


def rescale_values(values):
    return (values - values.min()) / (values.max() - values.min())


def compute_two_way_loss(a, b):
    return (
        F.cross_entropy(a, b.softmax(1), reduction="none")
        + F.cross_entropy(b, a.softmax(1), reduction="none")
    ) / 2


def test_roid_matches_reference_loop(classifier, monkeypatch):
    monkeypatch.setattr("gdalab.baselines.roid.jitter_batch", mirror_batch)
    roid = method(
        "roid:optimizer=sgd:rate=0.01:min_batch_size=1:check_statistics=False", classifier
    )
    network = tiny_network().train()
    weights = [*network[1].parameters(), *network[4].parameters()]
    source_weights = [weight.detach().clone() for weight in weights]
    optimizer = torch.optim.SGD(weights, 0.01, momentum=0.9, nesterov=True)
    mean_p = torch.full((4,), 0.25)
    for x in BATCHES:
        logits = network(x)
        p = logits.detach().softmax(1)
        diversity = rescale_values(1 - p @ mean_p / p.norm(dim=1) / mean_p.norm())
        certainty = rescale_values((p * p.log()).sum(1))
        keep = diversity >= diversity.mean()
        mean_p = 0.9 * mean_p + 0.1 * p.mean(0)
        q = logits[keep].softmax(1).clamp(max=0.99)
        losses = -(q * torch.log(q / (1 - q) + 1e-5)).sum(1)
        losses += compute_two_way_loss(network(x[keep].flip(3)), logits[keep])
        optimizer.zero_grad()
        (losses @ torch.exp(3 * diversity * certainty)[keep] / 16).backward()
        optimizer.step()
        for weight, source_weight in zip(weights, source_weights, strict=True):
            weight.data = 0.99 * weight.data + 0.01 * source_weight
        prior = p.mean(0) + 0.25 / p.mean(0).max()
        expected = (logits - logits.mean(1, keepdim=True)) * prior / prior.mean()
        torch.testing.assert_close(roid(x).logits, expected, atol=1e-3, rtol=0)
        torch.testing.assert_close(roid.weights, weights, atol=1e-5, rtol=0)


@given(st.floats(-30, 30), st.integers(1, 9))
def test_prior_correction_ignores_a_constant_logit_offset(offset, batch_size):
    logits = torch.randn(batch_size, 5, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(correct_prior(logits + offset), correct_prior(logits))


@pytest.mark.parametrize(("class_count", "min_confidence"), [(4, 0), (4, 1), (101, 0)])
def test_cotta_matches_reference_loop(monkeypatch, class_count, min_confidence):
    monkeypatch.setattr("gdalab.baselines.cotta.augment_batch", mirror_batch)
    name = "cotta:optimizer=sgd:momentum=0.5:views=2:restore_probability=0:check_statistics=False"
    cotta = method(name, tiny_network(class_count), min_confidence=min_confidence)
    student, teacher = tiny_network(class_count).train(), tiny_network(class_count).train()
    optimizer = torch.optim.SGD(student.parameters(), 0.01, momentum=0.9, nesterov=True)
    for x in (batch.flip(dim) for batch in BATCHES for dim in (2, 3)):
        targets = teacher(x.flip(3) if min_confidence else x).detach()
        loss = F.cross_entropy(student(x), targets.softmax(1))
        if class_count > 100:
            loss = compute_two_way_loss(student(x), targets).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        for average, weight in zip(teacher.parameters(), student.parameters(), strict=True):
            average.data = (average.data + weight.data) / 2
        torch.testing.assert_close(cotta(x).logits, targets, atol=1e-3, rtol=0)
    exported_weights = list(cotta.to_module().parameters())
    torch.testing.assert_close(exported_weights, list(teacher.parameters()), atol=1e-4, rtol=0)


@pytest.mark.parametrize("probability", [0.3, 1])
def test_cotta_restores_the_given_share_of_weights(classifier, probability):
    cotta = method("cotta:views=1:min_confidence=1", classifier, restore_probability=probability)
    cotta(BATCHES[0])
    pairs = zip(cotta.weights, cotta.initial_weights, strict=True)
    is_restored = torch.cat([(weight == initial).flatten() for weight, initial in pairs])
    assert is_restored.float().mean().item() == pytest.approx(probability, abs=0.05)


@given(st.integers(0, 99), st.integers(4, 40), st.integers(4, 40))
def test_jitter_is_the_same_for_every_image(seed, height, width):
    x = random_images(1, height, width).expand(2, -1, -1, -1)
    views = jitter_batch(x, np.random.default_rng(seed), "border")
    assert views.shape == x.shape and views.min() >= 0 and views.max() <= 1
    torch.testing.assert_close(views[0], views[1])
    assert not torch.allclose(views, x)


@pytest.mark.parametrize("affinity", ["knn", "rbf", "linear"])
def test_lame_matches_reference_iteration(classifier, affinity):
    x = BATCHES[0]
    features = F.normalize(classifier.encoder(x).double(), dim=1)
    distances = (features[:, None] - features).norm(dim=2)
    ranks = distances.argsort(1).argsort(1)
    kernel = {
        "knn": ((ranks >= 1) & (ranks <= 5)).double(),
        "rbf": torch.exp(-(distances**2) / (2 * distances[ranks == 4].mean() ** 2)),
        "linear": features @ features.T,
    }[affinity]
    expected = p = classifier(x).double().softmax(1)
    for _ in range(100):
        expected = F.normalize(p * torch.exp(kernel @ expected), p=1, dim=1)
    logits = method("lame", classifier, affinity=affinity)(x).logits
    torch.testing.assert_close(logits.double(), expected.log(), atol=1e-2, rtol=0)
