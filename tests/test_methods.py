"""The invariants of every method, and the validation of names and settings."""

import copy
import doctest
import io
from dataclasses import dataclass, fields
from unittest import mock

import pytest
import torch
from conftest import random_images
from torch import nn

import gdalab
from gdalab import METHODS, GdalabError

X = random_images(12)
CLIP_METHODS = ("tpt", "tps", "dmn", "bat")
NAMES = [*METHODS, "bn+panda", "cotta+panda", "classical+tent", "classical+tent+panda", "auto+bn"]
EXPORTABLE_NAMES = "source classical panda bn tent sar roid cotta bat dmn tent+panda classical+tent"


@pytest.fixture
def get_model(classifier, clip):
    return lambda name: clip if name.removesuffix("+panda") in CLIP_METHODS else classifier


@pytest.fixture
def build_method(get_model, clip, prior, arrays):
    guided = {"prior": prior, "style_model": clip, "views": 2, "style_crops": 1}
    fast_settings = {
        "gda": guided,
        "gda-paper": guided | {"steps": 2, "style": 5, "content": 5},
        "auto": {"prior": prior, "photographs": True},
        "unguided": {"prior": prior},
        **{name: {"prior": prior, "steps": 3} for name in ("dda", "diffpure")},
        **{name: {"views": 4} for name in ("memo", "tpt", "tps", "zero", "cotta")},
        **{name: {"clean": arrays, "epochs": 2} for name in ("svp", "cvp")},
        **{name: {"margin": 0.9} for name in ("eta", "sar", "deyo")},
    }

    def build_fast_method(name, **settings):
        defaults = fast_settings.get(name.partition("+")[0], {})
        return gdalab.method(name, get_model(name), **defaults | settings)

    return build_fast_method


@pytest.mark.parametrize("name", NAMES)
def test_method_preserves_model_input_and_rng_state_and_resets(build_method, get_model, name):
    model = get_model(name)
    initial_state = copy.deepcopy(model.state_dict())
    rng_state = torch.get_rng_state()
    x = X.clone()
    method = build_method(name)
    first = method(x)
    assert first.logits.shape == (12, 4) and first.logits.isfinite().all()
    assert first.images.shape == X.shape and first.images.min() >= 0 and first.images.max() <= 1
    assert method(random_images(1, 19, 27)).logits.isfinite().all()
    method.reset()
    assert torch.equal(method(x).logits, first.logits) and torch.equal(x, X)
    torch.testing.assert_close(model.state_dict(), initial_state, atol=0, rtol=0)
    assert not any(module.training or module._forward_pre_hooks for module in model.modules())
    assert all(not weight.requires_grad and weight.grad is None for weight in model.parameters())
    assert torch.equal(torch.get_rng_state(), rng_state)


@pytest.mark.parametrize("name", NAMES)
def test_predictions_depend_only_on_declared_scope(build_method, name):
    method = build_method(name)
    expected = method(X[:4]).logits
    if method.get_scope() == "image":
        torch.testing.assert_close(method(X[[3, 1]]).logits, expected[[3, 1]], atol=2e-3, rtol=0)
    elif method.get_scope() == "batch":
        method(X[4:])
        assert torch.equal(method(X[:4]).logits, expected)
    else:
        resumed = build_method(name)
        resumed.load_state(method.state())
        for batch in (X[4:], X):
            assert torch.equal(resumed(batch).logits, method(batch).logits)


def save_and_load(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize("name", NAMES)
def test_saved_method_continues_and_its_module_stays_frozen(build_method, name):
    method = build_method(name)
    method(X[:8])
    loaded, module = save_and_load(method), method.to_module()
    expected = module(X[:3])
    assert expected.shape == (3, 4) and not expected.requires_grad
    assert not any(weight.requires_grad for weight in module.parameters())
    for batch in (X[8:], X[:2]):
        assert torch.equal(loaded(batch).logits, method(batch).logits)
        module(batch)
    assert loaded.describe() == method.describe()
    assert torch.equal(module(X[:3]), expected)
    assert torch.equal(save_and_load(module)(X[:3]), expected)


@pytest.mark.parametrize("name", EXPORTABLE_NAMES.split())
def test_module_exports_with_dynamic_batch_and_ignores_the_batch(build_method, name):
    method = build_method(name)
    method(X)
    module = method.to_module()
    batch = torch.export.Dim("batch")
    exported = torch.export.export(module, (X[:2].clone(),), dynamic_shapes=[{0: batch}]).module()
    expected = torch.cat([module(image[None]) for image in X[:5]])
    torch.testing.assert_close(exported(X[:5]), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", ["gda", "auto", "memo", "lame", "auto+bn"])
def test_export_without_fixed_graph_names_the_cause(build_method, name):
    with pytest.raises(GdalabError, match="no fixed graph"):
        torch.export.export(build_method(name).to_module(), (X[:2],))


@pytest.mark.parametrize("name", ["bn", "tent", "tent+panda", "classical+tent", "classical", "gda"])
def test_module_reproduces_the_last_prediction(build_method, name):
    method = build_method(name)
    expected = method(X).logits
    torch.testing.assert_close(method.to_module()(X), expected, atol=1e-3, rtol=0)


def test_bat_module_uses_the_adapted_text_encoder(build_method):
    bat = build_method("bat")
    bat(X)
    torch.testing.assert_close(bat.to_module()(X), bat(X).logits, atol=1e-3, rtol=0)


def test_module_of_a_custom_stream_method_never_learns(classifier):
    class Counter(gdalab.Method):
        scope = "stream"
        call_count = 0

        def adapt(self, x):
            self.call_count += 1
            return gdalab.Output(self.classifier(x) * self.call_count, x)

    method = Counter(classifier)
    method(X)
    module = method.to_module()
    for _ in range(2):
        torch.testing.assert_close(module(X), 2 * classifier(X))


@pytest.mark.parametrize("name", [name for name in METHODS if name.endswith("+panda")])
def test_panda_with_beta_zero_equals_inner_method(build_method, name):
    inner = build_method(name.removesuffix("+panda"))
    without_offset = build_method(name, beta=0)
    with_offset = build_method(name, beta=1)
    for batch in (X, random_images(12, seed=1)):
        expected = inner(batch).logits
        torch.testing.assert_close(without_offset(batch).logits, expected)
    assert not torch.allclose(with_offset(batch).logits, expected)


@pytest.mark.parametrize("name", CLIP_METHODS)
def test_clip_method_rejects_classifier_without_text_tower(classifier, name):
    with pytest.raises(GdalabError, match=r"text tower.*clip-b32"):
        gdalab.method(name, classifier)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("bn", "BatchNorm.*resnet50"),
        ("svp", "clean="),
        ("tnet", "Did you mean tent"),
        ("tent:rat=1", "Did you mean rate"),
        ("panda:beta=-1", "beta"),
        ("panda:shuffle=x", "pooled"),
        ("tent:episodic=no", "True"),
        ("tent:episodic='False'", "True"),
        ("tent:check_statistics='False'", "True"),
        ("classical+tnet", "Did you mean tent"),
        ("classical+", "Unknown method ''"),
        ("classical+tent:rat=1", "Did you mean rate"),
        ("classical:rate=1+tent", "setting of classical 'rate'"),
        ("tent+classical", "tent doesn't change images"),
        ("tent+panda+lame", "tent doesn't change images"),
    ],
)
def test_invalid_method_or_setting_raises_error(clip, name, message):
    with pytest.raises(GdalabError, match=message):
        gdalab.method(name, clip)


@pytest.mark.parametrize("name", ["bn", "tent", "eta", "sar", "deyo", "tent+panda", "memo:views=1"])
def test_batch_norm_uses_running_statistics_for_single_value(name):
    """Panda makes one negative of a small batch, and DeYO may find one confident image."""
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv2d(3, 4, 16), nn.BatchNorm2d(4), nn.Flatten(), nn.BatchNorm1d(4))
    model = gdalab.load_classifier(network, size=16)
    method = gdalab.method(name, model)
    torch.testing.assert_close(method(X[:1]).logits, model(X[:1]), atol=0.05, rtol=0)
    assert method(X[:3]).logits.isfinite().all()


@pytest.mark.parametrize(
    "name", ["gda:views=1000000", "gda:steps=1000000000", "dda:steps=1001", "memo:views=2000"]
)
def test_settings_above_maximum_are_rejected(classifier, name):
    with pytest.raises(GdalabError, match="from 1 to 10"):
        gdalab.method(name, classifier)


def test_user_defined_setting_may_be_zero_or_negative(classifier):
    @dataclass(eq=False, repr=False, kw_only=True)
    class CustomMethod(gdalab.Method):
        steps: int = 0
        shift: float = -0.5

    assert CustomMethod(classifier, steps=-1).describe() == {"seed": 0, "steps": -1, "shift": -0.5}
    with pytest.raises(GdalabError, match="shift must be a number"):
        CustomMethod(classifier, shift="left")


@pytest.mark.parametrize(
    "name",
    [name for name, factory in METHODS.items() if "__dataclass_fields__" in dir(factory)],
)
def test_help_lists_every_setting(name):
    for field in fields(METHODS[name]):
        assert f" {field.name}: " in METHODS[name].__doc__


@pytest.mark.parametrize("function", [gdalab.method, gdalab.register_method])
def test_registry_docstring_examples_run(classifier, function):
    namespace = {"__name__": __name__, "gdalab": gdalab, "classifier": classifier, "x": X}
    examples = doctest.DocTestParser().get_examples(function.__doc__)
    assert examples
    with mock.patch.dict(METHODS):
        for example in examples:
            exec(example.source, namespace)


@pytest.mark.parametrize("name", ["unguided", "auto:photographs=True:deblur=False"])
def test_large_image_is_repaired_at_reduced_size_with_progress_bar(classifier, name, capsys):
    x = random_images(1, 1000, 1100)
    x = (x + 0.2 * torch.randn(x.shape, generator=torch.Generator().manual_seed(0))).clamp(0, 1)
    output = gdalab.method(name, classifier)(x)
    assert output.images.shape == x.shape and "0%" in capsys.readouterr().err
    assert output.images.diff().std() < x.diff().std()
