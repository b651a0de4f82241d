"""BN, Tent and their relatives outside their benchmarks: layer types, small batches, new heads."""

import functools

import pytest
import torch
from conftest import random_images, tiny_network
from hypothesis import given
from hypothesis import strategies as st
from timm import layers
from timm.layers.norm_act import FrozenBatchNormAct2d
from torch import nn
from torch.nn import functional as F
from torchvision.ops import FrozenBatchNorm2d
from transformers.models.convnext.modeling_convnext import ConvNextLayerNorm
from transformers.models.detr.modeling_detr import DetrFrozenBatchNorm2d
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from gdalab import GdalabError, load_classifier, method

X = random_images(16, 10)
BATCH_NORMS = {
    "batch": nn.BatchNorm2d,
    "batch without affine": functools.partial(nn.BatchNorm2d, affine=False),
    "batch without statistics": functools.partial(nn.BatchNorm2d, track_running_stats=False),
    "sync": nn.SyncBatchNorm,
    "torchvision frozen": FrozenBatchNorm2d,
    "timm frozen": functools.partial(FrozenBatchNormAct2d, apply_act=False),
    "timm batch": functools.partial(layers.BatchNormAct2d, apply_act=False),
    "transformers frozen": DetrFrozenBatchNorm2d,
}
NORMS = BATCH_NORMS | {
    "group": functools.partial(nn.GroupNorm, 2),
    "group without affine": functools.partial(nn.GroupNorm, 2, affine=False),
    "layer": nn.LayerNorm,
    "layer without affine": functools.partial(nn.LayerNorm, elementwise_affine=False),
    "instance": functools.partial(nn.InstanceNorm2d, affine=True),
    "instance without affine": nn.InstanceNorm2d,
    "rms": nn.RMSNorm,
    "rms without affine": functools.partial(nn.RMSNorm, elementwise_affine=False),
    "timm layer": layers.LayerNorm2d,
    "timm rms": layers.RmsNorm2d,
    "transformers layer": functools.partial(ConvNextLayerNorm, data_format="channels_first"),
    "transformers rms": LlamaRMSNorm,
}


def build_network(make_norm):
    """The norm layer's input is [B,8,8,8], so it may normalize the channels or the last axis."""
    torch.manual_seed(0)
    convolution = nn.Sequential(nn.AdaptiveAvgPool2d(10), nn.Conv2d(3, 8, 3))
    linear = nn.Linear(512, 2)
    linear.weight.data *= 5
    return nn.Sequential(convolution, make_norm(8), nn.ReLU(), nn.Flatten(), linear).eval()


def build_classifier(norm):
    return load_classifier(build_network(NORMS[norm]), size=10, mean=0, std=1)


@pytest.mark.parametrize("name", ["tent", "sar:margin=1", "eta:margin=1", "roid"])
@pytest.mark.parametrize("norm", NORMS)
def test_every_norm_layer_is_trained_with_two_classes(name, norm):
    classifier = build_classifier(norm)
    expected = classifier(X)
    adapter, control = method(name, classifier), method(name, classifier, rate=0)
    if norm != "batch without statistics":
        torch.testing.assert_close(adapter.to_module()(X), expected)
    adapter(X)
    control(X)
    assert not torch.allclose(adapter.to_module()(X), control.to_module()(X))
    assert torch.equal(classifier(X), expected)


@pytest.mark.parametrize("norm", BATCH_NORMS)
def test_every_batch_norm_matches_training_mode(norm):
    reference = build_network(nn.BatchNorm2d).train()
    tent = method("tent:optimizer=sgd:rate=0.1", build_classifier(norm), check_statistics=False)
    p = reference(X).softmax(1)
    (-(p * p.log()).sum(1).mean()).backward()
    torch.optim.SGD(reference[1].parameters(), 0.1).step()
    torch.testing.assert_close(tent(X).logits, reference(X), atol=1e-4, rtol=0)
    torch.testing.assert_close(tent.to_module()(X[:1]), reference(X)[:1], atol=1e-4, rtol=0)


def test_error_lists_the_supported_layers():
    with pytest.raises(GdalabError, match="GroupNorm, InstanceNorm"):
        method("tent", build_network(nn.Identity))


@given(st.integers(1, 16))
def test_small_batch_mixes_its_statistics_with_the_source(batch_size):
    network, x, weight = build_network(nn.BatchNorm2d), X[:batch_size], batch_size / 16
    logits = method("bn:check_statistics=False", network)(x).logits
    variance, mean = torch.var_mean(network[0](x).detach(), (0, 2, 3), correction=0)
    network[1].running_mean = weight * mean
    network[1].running_var = weight * variance + (1 - weight)
    torch.testing.assert_close(logits, network(x), atol=1e-4, rtol=0)


def test_module_averages_statistics_by_image_count_until_reset():
    network = build_network(nn.BatchNorm2d)
    bn, x = method("bn:check_statistics=False", network), random_images(48, 10)
    bn(x[:16])
    bn(x[16:])
    layer = next(m for m in bn.to_module().modules() if isinstance(m, nn.BatchNorm2d))
    torch.testing.assert_close(layer.running_mean, network[0](x).mean((0, 2, 3)))
    bn.reset()
    torch.testing.assert_close(bn.to_module()(x), network(x))


@functools.cache
def build_brightness_task(backbone_brightness):
    """Return a network that separates two brightness levels, and 32 images with their labels.

    BatchNorm's statistics come from images of `backbone_brightness`, and then only the head trains.
    """
    torch.manual_seed(0)
    labels = torch.arange(32) % 2
    x = 0.1 * torch.rand(32, 3, 4, 4) + 0.1 + 0.1 * labels.view(-1, 1, 1, 1)
    network = nn.Sequential(
        nn.BatchNorm2d(3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 2)
    )
    torch.optim.swa_utils.update_bn([x - x.mean() + backbone_brightness], network)
    network.eval()
    optimizer = torch.optim.Adam(network[3].parameters(), 0.1)
    for _ in range(300):
        optimizer.zero_grad()
        F.cross_entropy(network(x), labels).backward()
        optimizer.step()
    return load_classifier(network), x, labels


def compute_accuracy(adapter, x, labels, batch_size):
    logits = torch.cat([adapter(batch).logits for batch in x.split(batch_size)])
    return (logits.argmax(1) == labels).float().mean()


@pytest.mark.parametrize(
    "name", ["bn", "tent", "eta", "sar", "deyo", "roid", "cotta:views=2", "lame"]
)
@pytest.mark.parametrize("batch_size", [1, 2, 5])
def test_small_batches_of_one_class_keep_their_class(name, batch_size):
    classifier, x, labels = build_brightness_task(0.2)
    order = labels.argsort()
    assert compute_accuracy(method(name, classifier), x[order], labels[order], batch_size) == 1


def test_drift_on_single_images_is_bounded(classifier):
    """Adam moves a weight by about the rate, which the decay balances at 1e-3 / 15 / 0.02."""
    tent = method("tent", classifier)
    for _ in range(200):
        tent(X[:1])
    drift = torch.cat(tent.weights) - torch.cat(tent.initial_weights)
    assert 0 < drift.abs().max() < 0.004


@pytest.mark.parametrize("name", ["bn", "tent", "eta", "sar", "deyo", "roid", "bn+panda:beta=0"])
def test_head_on_frozen_backbone_keeps_its_accuracy(name):
    classifier, x, labels = build_brightness_task(0.4)
    assert compute_accuracy(method(name, classifier), x, labels, 16) == 1
    assert compute_accuracy(method(name, classifier, check_statistics=False), x, labels, 16) == 0.5


def test_statistics_check_accepts_batch_statistics_under_a_shift():
    classifier, x, labels = build_brightness_task(0.2)
    assert compute_accuracy(method("source", classifier), x + 0.5, labels, 16) == 0.5
    assert compute_accuracy(method("bn", classifier), x + 0.5, labels, 16) == 1


def test_sar_resets_when_the_entropy_halves_and_not_before():
    sar = method("sar", tiny_network(classes=2))
    sar(X)
    assert 0 < sar.running_average < 0.2
    state = sar.state() | {"average": sar.running_average / 4}
    sar.load_state(state)
    sar(X)
    assert sar.running_average is None
