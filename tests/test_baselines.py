"""Each baseline against an independent implementation of its update rule."""

import doctest
import math

import numpy as np
import pytest
import torch
from conftest import random_images, tiny_network
from torch import nn
from torch.nn import functional as F

import gdalab
from gdalab import GdalabError, entropy, load_classifier, load_dataset, method
from gdalab.baselines.clip import compute_bat_loss
from gdalab.baselines.online import OnlineMethod
from gdalab.baselines.prompts import (
    apply_convolutional_prompt,
    compute_contrastive_loss,
    sample_flips,
)
from gdalab.baselines.views import make_augmix_views

X = random_images(16)
OTHER_X = random_images(16, seed=1)


def are_weights_unchanged(adapter):
    pairs = zip(adapter.weights, adapter.initial_weights, strict=True)
    return all(torch.equal(weight, initial_weight) for weight, initial_weight in pairs)


def build_trainable_network():
    """Return the `classifier` fixture's network in training mode, and its affine parameters."""
    network = tiny_network().train()
    return network, [*network[1].parameters(), *network[4].parameters()]


def compute_sgd_step(weights, gradients, rate):
    return [weight - rate * gradient for weight, gradient in zip(weights, gradients, strict=True)]


def test_dda_equals_diffpure_at_weight_zero_and_otherwise_keeps_low_frequencies(classifier, prior):
    settings = {"prior": prior, "t0": 200, "steps": 10}
    unguided = method("diffpure", classifier, **settings)(X).images
    torch.testing.assert_close(method("dda", classifier, weight=0, **settings)(X).images, unguided)
    output = method("dda", classifier, weight=0.5, **settings)(X)
    assert F.avg_pool2d(output.images - X, 4).norm() < 0.8 * F.avg_pool2d(unguided - X, 4).norm()
    ensemble = (classifier(X).softmax(1) + classifier(output.images).softmax(1)) / 2
    torch.testing.assert_close(output.logits.softmax(1), ensemble)


def test_bn_ignores_running_statistics():
    network, x = tiny_network(), random_images(50)
    network[1].running_mean += 5
    logits = method("bn", load_classifier(network))(x).logits
    torch.testing.assert_close(logits, network.train()(x), atol=1e-4, rtol=0)


def test_online_method_docstring_example_trains_on_pseudo_labels(classifier):
    namespace = {"__name__": __name__, "gdalab": gdalab, "classifier": classifier, "x": X}
    for example in doctest.DocTestParser().get_examples(OnlineMethod.__doc__):
        exec(example.source, namespace)

    network, affine_parameters = build_trainable_network()
    logits = network(X)
    torch.testing.assert_close(namespace["output"].logits, logits, atol=1e-4, rtol=0)
    keep = logits.softmax(1).amax(1) > 0.3
    F.cross_entropy(logits[keep], logits.argmax(1)[keep]).backward()
    torch.optim.Adam(affine_parameters, 1e-3).step()
    adapter = namespace["pseudo_label"]
    torch.testing.assert_close(adapter.weights, affine_parameters)
    adapter.reset()
    assert are_weights_unchanged(adapter)


def test_tent_matches_reference_loop(classifier):
    network, affine_parameters = build_trainable_network()
    optimizer = torch.optim.SGD(affine_parameters, 0.1, momentum=0.9)
    tent = method("tent:optimizer=sgd:rate=0.1", classifier)
    for x in (X, OTHER_X):
        optimizer.zero_grad()
        entropy(network(x)).mean().backward()
        optimizer.step()
        torch.testing.assert_close(tent(x).logits, network(x), atol=1e-4, rtol=0)


def test_episodic_tent_ignores_earlier_batches_and_differs_from_bn(classifier):
    tent = method("tent:episodic=true", classifier)
    first_logits = tent(X).logits
    tent(OTHER_X)
    assert torch.equal(tent(X).logits, first_logits)
    assert not torch.allclose(first_logits, method("bn", classifier)(X).logits)


def test_eta_matches_reference_update(classifier):
    network, affine_parameters = build_trainable_network()
    entropies = entropy(network(X))
    max_entropy = 0.4 * math.log(4)
    weighted = (max_entropy - entropies.detach()).exp() * entropies
    gradients = torch.autograd.grad(weighted[entropies < max_entropy].mean(), affine_parameters)
    expected = compute_sgd_step(affine_parameters, gradients, 0.1)
    eta = method("eta:optimizer=sgd:rate=0.1:max_cosine=0", classifier)
    for _ in range(2):  # in the second call, max_cosine rejects every image
        eta(X)
        torch.testing.assert_close(eta.weights, expected)


def test_sar_applies_gradient_from_perturbed_weights(classifier):
    network, _ = build_trainable_network()
    weights = list(network[1].parameters())
    initial_weights = [weight.detach().clone() for weight in weights]
    first_gradients = torch.autograd.grad(entropy(network(X)).mean(), weights)
    for weight, gradient in zip(weights, first_gradients, strict=True):
        weight.data += 0.05 * gradient / torch.cat(first_gradients).norm()
    gradients = torch.autograd.grad(entropy(network(X)).mean(), weights)
    sar = method("sar:optimizer=sgd:rate=0.1:margin=1:reset_below=0", classifier)
    sar(X)
    torch.testing.assert_close(sar.weights, compute_sgd_step(initial_weights, gradients, 0.1))


@pytest.mark.parametrize(
    "name", ["eta:margin=0", "sar:rate=0", "sar:reset_below=9", "deyo:min_drop=1"]
)
def test_settings_that_prevent_updates_leave_weights_unchanged(classifier, name):
    adapter = method(name, classifier)
    adapter(X)
    assert are_weights_unchanged(adapter)


def test_deyo_trains_only_if_predictions_depend_on_shape(classifier):
    color_network = nn.Sequential(
        nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.LayerNorm(3), nn.Linear(3, 4)
    )
    for model, expect_update in ((load_classifier(color_network), False), (classifier, True)):
        deyo = method("deyo:margin=1", model)
        deyo(X)
        assert are_weights_unchanged(deyo) != expect_update


def test_deyo_freezes_last_resnet_stage():
    deyo = method("deyo", load_classifier("resnet10t", pretrained=False))
    trained = {name for name, weight in deyo.classifier.named_parameters() if weight.requires_grad}
    assert any("layer3" in name for name in trained)
    assert not any("layer4" in name for name in trained)


@pytest.mark.parametrize(
    ("class_count", "expected_type"),
    [(10, torch.optim.AdamW), (100, torch.optim.Adam), (101, torch.optim.AdamW)],
)
def test_bat_chooses_optimizer_by_class_count(clip, class_count, expected_type):
    classes = [f"c{index}" for index in range(class_count)]
    optimizer = method("bat", clip.with_classes(classes)).torch_optimizer
    assert type(optimizer) is expected_type
    assert optimizer.defaults["weight_decay"] == 0.01


def test_memo_matches_one_sgd_step_and_restores_weights():
    network = tiny_network().eval()
    memo = method("memo:views=4:rate=0.01:stored_weight=1e12", load_classifier(network))
    probabilities = network(make_augmix_views(X[0], 4, 0)).softmax(1).mean(0)
    loss = -(probabilities * probabilities.log()).sum()
    loss.backward()
    torch.optim.SGD(network.parameters(), 0.01).step()
    torch.testing.assert_close(memo(X[:1]).logits, network(X[:1]), atol=1e-4, rtol=0)
    assert are_weights_unchanged(memo)


def test_contrastive_loss_matches_closed_form():
    orthogonal = torch.eye(3)[:, None].expand(3, 4, 3)
    expected = math.log(1 + 8 * math.exp(-5))
    assert float(compute_contrastive_loss(orthogonal)) == pytest.approx(expected, abs=1e-6)


def test_contrastive_head_is_trained_and_cached(classifier, arrays, monkeypatch):
    x = load_dataset(arrays).images()
    flips = sample_flips(np.random.default_rng(0), 24)
    initial_loss = method("svp", classifier, clean=arrays, epochs=1).compute_loss(x, flips)
    trained_loss = method("svp", classifier, clean=arrays, epochs=40).compute_loss(x, flips)
    assert trained_loss < initial_loss - 1
    monkeypatch.delattr("gdalab.baselines.prompts.PromptMethod._train_head")
    assert method("cvp", classifier, clean=arrays, epochs=40).compute_loss(x, flips) == trained_loss


def test_contrastive_head_requires_two_clean_images(classifier, arrays):
    with pytest.raises(GdalabError, match="at least 2 clean images, got 1"):
        method("svp", classifier, clean=arrays, clean_limit=1)


def test_svp_respects_radius_and_region(classifier, arrays):
    settings = {"clean": arrays, "radius": 0.03}
    patch_delta = method("svp:region=patch", classifier, **settings)(X).images - X
    assert 0.02 < patch_delta.abs().max() <= 0.03 + 1e-6
    padding_delta = method("svp:region=padding", classifier, **settings)(X).images - X
    assert padding_delta.any()
    assert not padding_delta[..., 1:-1, 1:-1].any()


def test_cvp_is_identity_at_strength_one_and_blur_at_zero():
    unchanged = apply_convolutional_prompt(X, torch.rand(5, 5), torch.tensor(1.0))
    torch.testing.assert_close(unchanged, X)
    blurred = apply_convolutional_prompt(X, torch.ones(3, 3), torch.tensor(0.0))
    torch.testing.assert_close(blurred[..., 1:-1, 1:-1], F.avg_pool2d(X, 3, 1))


@pytest.mark.parametrize("name", ["tpt", "tps"])
def test_text_tuning_starts_at_zero_shot_and_lowers_entropy(clip, name):
    zero_shot_logits = clip(X)
    untuned_logits = method(name, clip, rate=0, views=4)(X).logits
    torch.testing.assert_close(untuned_logits, zero_shot_logits, atol=1e-4, rtol=0)
    tuned_logits = method(name, clip, rate=1e-4, views=1)(X).logits
    assert entropy(tuned_logits).mean() < entropy(zero_shot_logits).mean()


def test_tps_shift_is_bounded_by_rate(clip):
    tps = method("tps", clip, views=4)
    embed_classes = tps.embed_classes
    shifts = []

    def record_shift(shift):
        shifts.append(shift.detach().clone())
        return embed_classes(shift)

    tps.embed_classes = record_shift
    tps(X[:1])
    assert 0 < shifts[-1].abs().max() <= 5e-3 * (1 + 1e-5)


def test_zero_counts_confident_votes_and_breaks_ties(classifier):
    margins = torch.tensor([9.0, 8, 7, 6, 5, 4])[:, None]
    logits = F.one_hot(torch.tensor([0, 1, 2, 1, 0, 0]), 4) * margins
    fractions = method("zero:views=6:share=0.67", classifier).classify_views(logits).exp()
    assert fractions.tolist() == pytest.approx([0.25, 0.5, 0.25, 0], abs=1e-6)
    assert method("zero:views=6:share=0.34", classifier).classify_views(logits).argmax() == 1


def test_dmn_keeps_lowest_entropies(clip):
    dmn = method("dmn:slots=2", clip)
    dmn(X)
    dmn(OTHER_X)
    logits = clip(torch.cat([X, OTHER_X]))
    for class_index in logits.argmax(1).unique():
        expected = entropy(logits[logits.argmax(1) == class_index]).sort().values[:2]
        actual = dmn.entropies[class_index].sort().values[: len(expected)]
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def test_bat_loss_matches_closed_form():
    text, logits = torch.eye(2), 99 * torch.eye(2)
    assert float(compute_bat_loss(logits[[0, 0]], 3 * text[[0, 0]], text)) == pytest.approx(-3)
    assert float(compute_bat_loss(logits, 3 * text, text)) == pytest.approx(-3 - 2)


def test_bat_trains_both_encoders(clip):
    bat = method("bat", clip)
    bat(X)
    trained = bat.classifier
    assert not torch.equal(trained.text.model.ln_final.bias, clip.text.model.ln_final.bias)
    assert not torch.equal(trained.encoder.network.ln_post.bias, clip.encoder.network.ln_post.bias)


def test_classical_selects_lowest_entropy(classifier):
    output = method("classical", classifier)(X)
    assert (entropy(output.logits) <= entropy(classifier(X))).all()
    assert not torch.equal(output.images, X)
    torch.testing.assert_close(output.logits, classifier(output.images))
