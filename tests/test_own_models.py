"""A loaded module returns the same logits as the user's code, for any module and transform."""

import argparse
import copy
import pickle
import threading
from collections import namedtuple
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import open_clip
import pytest
import timm
import torch
import torchvision
import transformers
from conftest import random_images, tiny_network
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps
from safetensors.torch import save_file, save_model
from torch import nn
from torch.nn.utils import prune
from torchvision import transforms as T
from torchvision.transforms import v2

import gdalab
from gdalab import GdalabError, load_classifier, load_image, load_sample, load_weights, to_pil
from gdalab.data.classes import get_imagenet_names

IMAGES = random_images(5)
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
CAT_IMAGE = to_pil(load_sample("cat", None))


class Wrapper(nn.Module):
    def __init__(self, inner, map_output=lambda y: y, map_input=lambda x: x):
        super().__init__()
        self.inner = inner
        self.map_output = map_output
        self.map_input = map_input

    def forward(self, x):
        return self.map_output(self.inner(self.map_input(x)))


def assert_methods_run(classifier, x=IMAGES):
    for name in ("tent", "panda", "memo:views=2", "gda:style=0:views=2"):
        assert gdalab.method(name, classifier)(x).logits.isfinite().all()
    assert gdalab.grad_cam(classifier, x).amax((1, 2)).min() > 0.99


def prune_first_layer(network):
    prune.l1_unstructured(network[0], "weight", 0.5)
    return network


def add_lock(network):
    network.lock = threading.Lock()
    return network


def add_weight_norm(network):
    nn.utils.parametrizations.weight_norm(network[0])
    return network


WRAPPERS = {
    "DataParallel": nn.DataParallel,
    "compiled": torch.compile,
    "compiled inside": lambda network: Wrapper(torch.compile(network)),
    "pruned": prune_first_layer,
    "weight norm": add_weight_norm,
    "lock": add_lock,
    "view": lambda network: Wrapper(network, map_input=lambda x: x.view(len(x), -1).view(x.shape)),
    "in place": lambda network: Wrapper(network, map_input=lambda x: x.mul_(1)),
    "squeezed": lambda network: Wrapper(network, torch.squeeze),
    "maps": lambda network: Wrapper(network, lambda y: y[..., None, None]),
    "object": lambda network: Wrapper(network, lambda y: SimpleNamespace(logits=y, loss=None)),
    "dict": lambda network: Wrapper(network, lambda y: {"out": y}),
    "tuple": lambda network: Wrapper(network, lambda y: (y, y.repeat(1, 3))),
    "named": lambda network: Wrapper(network, lambda y: namedtuple("O", "aux logits")(-y, y)),
    "softmax": lambda network: nn.Sequential(network, nn.Softmax(1)),
    "log softmax": lambda network: nn.Sequential(network, nn.LogSoftmax(1)),
    "double": lambda network: Wrapper(network.double(), map_input=lambda x: x),
}


@pytest.mark.parametrize("kind", WRAPPERS)
def test_wrapped_module_keeps_probabilities_and_supports_methods(kind):
    network = tiny_network().eval()
    module = WRAPPERS[kind](network)
    expected = network(IMAGES.to(network[-1].weight)).softmax(1).float().detach()
    classifier = load_classifier(module, list("abcd"))
    torch.testing.assert_close(classifier(IMAGES).softmax(1), expected, atol=1e-5, rtol=0)
    torch.testing.assert_close(classifier(IMAGES[:1]).softmax(1), expected[:1], atol=1e-5, rtol=0)
    assert_methods_run(classifier)


@pytest.mark.parametrize("map_output", [lambda z: z, torch.sigmoid, lambda z: z[:, 0]])
def test_single_output_gives_two_classes(map_output):
    network = tiny_network(1).eval()
    classifier = load_classifier(Wrapper(network, map_output), ["no", "yes"])
    torch.testing.assert_close(
        classifier(IMAGES).softmax(1)[:, 1:], network(IMAGES).sigmoid().detach()
    )
    assert gdalab.grad_cam(classifier, IMAGES, "no").amax((1, 2)).min() > 0.99
    assert_methods_run(classifier)


def test_output_argument_selects_among_several_tensors():
    network = tiny_network().eval()
    module = Wrapper(network, lambda y: {"coarse": -y, "fine": y})
    with pytest.raises(GdalabError, match="output='coarse' or output='fine'"):
        load_classifier(module)
    torch.testing.assert_close(
        load_classifier(module, output="fine")(IMAGES), network(IMAGES).detach()
    )


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("kind", ["script", "trace", "export"])
def test_traced_module_requires_explicit_preprocessing(kind):
    network = tiny_network().eval()
    dynamic_shapes = ({0: torch.export.Dim.AUTO},)
    module = {
        "script": lambda: torch.jit.script(network),
        "trace": lambda: torch.jit.trace(network, IMAGES),
        "export": lambda: torch.export.export(
            network, (IMAGES,), dynamic_shapes=dynamic_shapes
        ).module(),
    }[kind]()
    with pytest.raises(GdalabError, match="transform="):
        load_classifier(module)
    classifier = load_classifier(module, size=16, mean=0, std=1)
    torch.testing.assert_close(classifier(IMAGES), network(IMAGES).detach())
    for name in ("classical", "panda", "auto", "memo:views=2"):
        assert gdalab.method(name, classifier)(IMAGES).logits.isfinite().all()
    assert gdalab.grad_cam(classifier, IMAGES).shape == (5, 16, 16)


def test_batch_dependent_network_is_not_chunked():
    module, x = Wrapper(tiny_network().eval(), lambda y: y - 0.5 * y.mean(0)), random_images(50)
    torch.testing.assert_close(load_classifier(module)(x), module(x).detach())


def test_nondeterministic_module_raises():
    with pytest.raises(GdalabError, match="random"):
        load_classifier(Wrapper(tiny_network(), nn.functional.dropout))


def compose_normalized(*steps):
    return T.Compose([*steps, T.ToTensor(), T.Normalize(MEAN, STD)])


TRANSFORMS = {
    "resize and crop": compose_normalized(T.Resize(40), T.CenterCrop(32)),
    "squash": compose_normalized(T.Resize((24, 40))),
    "padded": compose_normalized(lambda image: ImageOps.pad(image, (40, 30))),
    "crop only": compose_normalized(T.CenterCrop(100)),
    "shorter side": compose_normalized(T.Resize(32)),
    "nearest": compose_normalized(T.Resize((32, 32), T.InterpolationMode.NEAREST)),
    "normalization only": compose_normalized(),
    "three gray channels": compose_normalized(T.Resize((32, 32)), T.Grayscale(3)),
    "resize last": T.Compose([T.ToTensor(), T.Normalize(MEAN, STD), T.Resize((32, 32))]),
    "bgr, 0 to 255": T.Compose([T.Resize(32), T.ToTensor(), lambda x: 255 * x.flip(0) - 110]),
    "v2": v2.Compose(
        [v2.ToImage(), v2.Resize(36), v2.CenterCrop(32), v2.ToDtype(torch.float32, scale=True)]
    ),
    "weights": torchvision.models.ResNet50_Weights.DEFAULT.transforms(),
    "timm": timm.data.create_transform(48, crop_pct=0.9, interpolation="bicubic"),
}


@pytest.mark.parametrize("kind", TRANSFORMS)
def test_transform_reproduces_reference_logits(kind, tmp_path):
    network, transform = tiny_network().eval(), TRANSFORMS[kind]
    classifier = load_classifier(network, list("abcd"), transform=transform)
    (tmp_path / "a").mkdir()
    images = [CAT_IMAGE, CAT_IMAGE.resize((32, 32)), CAT_IMAGE.resize((224, 224))]
    expected = torch.cat([network(transform(image)[None]) for image in images]).detach()
    for index, image in enumerate(images):
        image.save(tmp_path / f"a/{index}.png")
        logits = classifier(load_image(image, None))
        torch.testing.assert_close(logits[0], expected[index], atol=1e-4, rtol=0)
    rows = gdalab.evaluate(tmp_path, classifier, "source").sort_values("image")
    assert rows["entropy"].tolist() == pytest.approx(gdalab.entropy(expected).tolist(), abs=1e-3)
    assert_methods_run(classifier, random_images(2, 120))


@pytest.fixture(scope="module")
def cropping_classifier():
    return load_classifier(tiny_network(), transform=TRANSFORMS["resize and crop"])


@given(st.integers(20, 90), st.integers(20, 90))
def test_transform_matches_for_any_image_shape(cropping_classifier, height, width):
    x = random_images(1, height, width)
    transformed = TRANSFORMS["resize and crop"](to_pil(x))
    expected = tiny_network().eval()(transformed[None]).detach()
    torch.testing.assert_close(cropping_classifier(x), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("steps", [[], [T.Grayscale()]])
def test_one_channel_network_gets_grayscale_input(steps):
    network = tiny_network().eval()
    network[0] = nn.Conv2d(1, 8, 3)
    transform = T.Compose([*steps, T.ToTensor(), T.Normalize(0.13, 0.31)])
    gray = to_pil(IMAGES[0]).convert("L")
    expected = network(transform(gray)[None]).detach()
    for options in ({"transform": transform}, {"mean": 0.13, "std": 0.31}):
        classifier = load_classifier(network, **options)
        torch.testing.assert_close(classifier(load_image(gray, None)), expected, atol=1e-4, rtol=0)
    assert_methods_run(classifier)


def test_transform_rejects_an_image_that_it_would_enlarge_past_the_pixel_limit(cropping_classifier):
    with pytest.raises(GdalabError, match="too narrow"):
        cropping_classifier(torch.zeros(1, 3, 1, 300_000))


def test_random_transform_raises():
    with pytest.raises(GdalabError, match="random"):
        load_classifier(tiny_network(), transform=compose_normalized(T.RandomHorizontalFlip()))


def test_tensor_transform_is_accepted_only_if_its_input_range_is_unambiguous():
    network, x = tiny_network().eval(), random_images(2)
    classifier = load_classifier(network, transform=T.Normalize(MEAN, STD))
    expected = network(T.Normalize(MEAN, STD)(x))
    torch.testing.assert_close(classifier(x), expected, atol=1e-4, rtol=0)
    with pytest.raises(GdalabError, match=r"start it with ToTensor\(\)"):
        load_classifier(network, transform=lambda image: image.float() - 0.5)


def test_wrapped_library_model_is_normalized_once():
    model, x = timm.create_model("resnet18").eval(), load_sample("cat")
    normalize = T.Normalize(MEAN, STD)
    expected = model(normalize(x)).detach()
    for module in (Wrapper(model), nn.Sequential(model), Wrapper(model, map_input=normalize)):
        torch.testing.assert_close(load_classifier(module)(x), expected, atol=1e-4, rtol=0)


def test_ambiguous_model_error_names_required_argument():
    backbone = list(torchvision.models.resnet18().children())[:-1]
    fine_tuned = load_classifier(torchvision.models.resnet18(num_classes=3))
    cases = {
        "transform=": lambda: load_classifier(
            nn.Sequential(*backbone, nn.Flatten(), nn.Linear(512, 3))
        ),
        "size=": lambda: fine_tuned(random_images(1, 32)),
        "features": lambda: load_classifier(timm.create_model("resnet10t", num_classes=0)),
        "not both": lambda: load_classifier(
            tiny_network(), transform=compose_normalized(), size=32
        ),
        "nn.Module": lambda: load_classifier("best.ckpt"),
    }
    for message, call in cases.items():
        with pytest.raises(GdalabError, match=message):
            call()


def test_moving_classifier_updates_runtime_device(classifier):
    moved = copy.deepcopy(classifier).to("meta")
    assert moved.runtime.device.type == next(moved.parameters()).device.type == "meta"
    assert classifier.runtime.device.type == "cpu"
    assert load_classifier(classifier, device="meta").runtime.device.type == "meta"


@pytest.mark.real
@pytest.mark.parametrize("name", ["microsoft/resnet-50", "google/vit-base-patch16-224"])
def test_hugging_face_classifier_matches_transformers(name):
    from transformers import AutoImageProcessor, AutoModelForImageClassification

    model = AutoModelForImageClassification.from_pretrained(name)
    processor = AutoImageProcessor.from_pretrained(name)
    expected = model(**processor(CAT_IMAGE, return_tensors="pt")).logits.detach()
    for classifier in (load_classifier(f"hf:{name}"), load_classifier(model, transform=processor)):
        logits = classifier(load_image(CAT_IMAGE, None))
        torch.testing.assert_close(logits, expected, atol=1e-3, rtol=0)
        assert classifier.is_imagenet and "cat" in classifier.classes[logits.argmax()]
        assert classifier.encoder.is_photographic


@pytest.mark.real
def test_siglip_matches_open_clip():
    names = ["cat", "cup of coffee"]
    classifier = load_classifier("hf:timm/ViT-B-16-SigLIP", names, precision="fp32")
    model, _, transform = open_clip.create_model_and_transforms("ViT-B-16-SigLIP", "webli")
    tokens = classifier.text.tokenizer([f"a photo of a {name}." for name in names])
    with torch.no_grad():
        expected, _ = model.eval().get_logits(transform(CAT_IMAGE)[None], tokens)
    assert (classifier(load_image(CAT_IMAGE, None)) - expected).abs().max() < 0.05
    assert expected.argmax() == 0
    with pytest.raises(GdalabError, match="64 tokens"):
        classifier.with_classes(["cat", "very " * 64 + "large dog"])


def test_coca_and_quick_gelu_models_follow_open_clip_config(monkeypatch):
    create_model = open_clip.create_model
    quick_gelu_values = []

    def create_single_layer_model(architecture, weights, **options):
        quick_gelu_values.append(options["force_quick_gelu"])
        config = open_clip.get_model_config(architecture)
        overrides = {key: value | {"layers": 1} for key, value in config.items() if "_cfg" in key}
        return create_model(architecture, **overrides, **options)

    monkeypatch.setattr(open_clip, "create_model", create_single_layer_model)
    for name in ("coca_ViT-B-32:laion2b_s13b_b90k", "ViT-B-32:metaclip_400m"):
        classifier = load_classifier(f"open_clip:{name}", ["cat", "dog"], pretrained=False)
        assert gdalab.method("panda", classifier)(IMAGES).logits.shape == (5, 2)
    assert quick_gelu_values == [False, True]


def add_prefix(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


CHECKPOINTS = {
    "plain": lambda state: state,
    "DataParallel": lambda state: add_prefix("module.", state),
    "compiled": lambda state: {"model": add_prefix("_orig_mod.", state), "epoch": 3},
    "tutorial": lambda state: {"model_state_dict": state, "best": np.float64(0.9)},
    "timm": lambda state: {
        "state_dict": state,
        "state_dict_ema": {name: -tensor for name, tensor in state.items()},
    },
    "Lightning": lambda state: {
        "state_dict": add_prefix("net.", state) | {"criterion.weight": torch.ones(4)},
        "hyper_parameters": argparse.Namespace(rate=0.1),
        "optimizer_states": [{"state": {}}],
    },
}


@pytest.mark.parametrize("kind", [*CHECKPOINTS, "safetensors"])
def test_load_weights_reads_common_formats(kind, tmp_path):
    state = {name: tensor + 1 for name, tensor in tiny_network().state_dict().items()}
    path, network = tmp_path / f"best.{kind}", tiny_network()
    if kind == "safetensors":
        save_file(state, path)
    else:
        torch.save(CHECKPOINTS[kind](state), path)
    load_weights(network, path)
    torch.testing.assert_close(network.state_dict(), state)


def test_load_weights_runs_no_code_and_rejects_invalid_checkpoints(tmp_path):
    class FileCreator:
        def __reduce__(self):
            return open, (str(tmp_path / "marker"), "w")

    state, path = tiny_network().state_dict(), tmp_path / "best.pt"
    torch.save({"state_dict": state, "callback": FileCreator()}, path)
    load_weights(tiny_network(), path)
    for checkpoint, message in (
        (tiny_network(), "state_dict"),
        (tiny_network(5).state_dict(), "doesn't fit"),
        (state | {"8.weight": torch.ones(1)}, "lacks"),
        ({"teacher": state, "student": state}, "several sets.*student"),
    ):
        torch.save(checkpoint, path)
        with pytest.raises(GdalabError, match=message):
            load_weights(tiny_network(), path)
    for content in (pickle.dumps(FileCreator(), 2), b"", path.read_bytes()[:999]):
        path.write_bytes(content)
        with pytest.raises(GdalabError, match="Can't read"):
            load_weights(tiny_network(), path)
    assert not (tmp_path / "marker").exists()


def test_load_weights_restores_shared_layers(tmp_path):
    def create_network():
        shared = nn.Linear(4, 4)
        # save_model keeps the alphabetically first key, so the module's first key is absent.
        return nn.ModuleDict([("z", shared), ("middle", nn.Linear(4, 4)), ("a", shared)])

    saved, network = create_network(), create_network()
    save_model(saved, tmp_path / "model.safetensors")
    load_weights(network, tmp_path / "model.safetensors")
    torch.testing.assert_close(network.state_dict(), saved.state_dict())


def create_transformers_model(family, depth=1, **options):
    config = {
        "vit": lambda: transformers.ViTConfig(
            image_size=16, hidden_size=8, num_hidden_layers=depth, num_attention_heads=1, **options
        ),
        "swin": lambda: transformers.SwinConfig(
            image_size=16, embed_dim=8, depths=[depth], num_heads=[1], window_size=2, **options
        ),
        "resnet": lambda: transformers.ResNetConfig(hidden_sizes=[8], depths=[depth], **options),
    }[family]()
    return transformers.AutoModelForImageClassification.from_config(config).eval()


@pytest.mark.parametrize("family", ["vit", "swin", "resnet"])
def test_load_weights_reads_save_pretrained(family, tmp_path):
    saved = create_transformers_model(family, depth=2)
    saved.save_pretrained(tmp_path / "single")
    saved.save_pretrained(tmp_path / "sharded", max_shard_size="2KB")
    for path in ("single/model.safetensors", "single", "sharded"):
        network = create_transformers_model(family, depth=2)
        load_weights(network, tmp_path / path)
        torch.testing.assert_close(network.state_dict(), saved.state_dict())
    for options in ({"depth": 1}, {"depth": 3}, {"depth": 2, "num_labels": 5}):
        with pytest.raises(GdalabError, match=r"doesn't fit|lacks"):
            load_weights(create_transformers_model(family, **options), tmp_path / "single")


@pytest.mark.parametrize(
    ("create_model", "message"),
    [
        (lambda: nn.Sequential(tiny_network(), nn.Sigmoid()), "multi-label"),
        (lambda: Wrapper(tiny_network(), lambda y: y.sigmoid()[:, :3]), "multi-label"),
        (
            lambda: Wrapper(
                create_transformers_model("vit", problem_type="multi_label_classification")
            ),
            "multi-label",
        ),
        (
            lambda: create_transformers_model("vit", problem_type="regression", num_labels=1),
            "regression",
        ),
    ],
)
def test_model_without_exclusive_classes_raises(create_model, message):
    with pytest.raises(GdalabError, match=message):
        load_classifier(create_model(), size=16, mean=0, std=1)


def test_one_label_of_a_multi_label_model_keeps_its_probability():
    network = tiny_network().eval()
    classifier = load_classifier(Wrapper(network, lambda y: y.sigmoid()[:, 2]), ["no", "yes"])
    expected = network(IMAGES).sigmoid()[:, 2].detach()
    torch.testing.assert_close(classifier(IMAGES).softmax(1)[:, 1], expected)


def test_unverified_1000_outputs_do_not_get_imagenet_names():
    classifier = load_classifier(tiny_network(1000))
    assert classifier.is_unnamed and not classifier.is_imagenet
    assert load_classifier(tiny_network(1000), get_imagenet_names()).is_imagenet
    names = ["tench", *(f"fish {index}" for index in range(999))]
    model = create_transformers_model("vit", id2label=dict(enumerate(names)))
    classifier = load_classifier(model, size=16, mean=0, std=1)
    assert classifier.classes == names and not classifier.is_imagenet


@pytest.mark.real
def test_imagenet_module_gets_imagenet_names_unless_its_outputs_are_permuted():
    network = timm.create_model("resnet18.a1_in1k", pretrained=True)
    classifier = load_classifier(network)
    assert classifier.is_imagenet and classifier.encoder.is_photographic
    assert load_classifier(Wrapper(network, lambda y: y.flip(1))).is_unnamed


def test_torchvision_recipe_follows_the_downloaded_weights(tmp_path, monkeypatch):
    monkeypatch.setattr("torch.hub.get_dir", lambda: str(tmp_path))
    (tmp_path / "checkpoints").mkdir()
    for weights in torchvision.models.MobileNet_V2_Weights:
        network = torchvision.models.mobilenet_v2()
        with pytest.raises(GdalabError, match=r"MobileNet_V2_Weights\.IMAGENET1K_V2\.transforms"):
            load_classifier(network, mean=MEAN, std=STD)
        torch.save(network.state_dict(), tmp_path / "checkpoints" / weights.url.split("/")[-1])
        classifier = load_classifier(torchvision.models.mobilenet_v2(weights=weights))
        actual = classifier.encoder.preprocess(load_image(CAT_IMAGE, None))[0]
        torch.testing.assert_close(actual, weights.transforms()(CAT_IMAGE), atol=0.04, rtol=0)
    new_head = load_classifier(torchvision.models.mobilenet_v2(num_classes=3))
    assert new_head.encoder.preprocess.crop == 224 / 256


def test_hf_directory_errors_name_the_cause(tmp_path, monkeypatch):
    def raise_offline(*args, **kwargs):
        raise OSError("offline")

    monkeypatch.chdir(tmp_path)
    model = create_transformers_model("vit")
    model.save_pretrained("output/checkpoint-5")
    model.config.save_pretrained("config-only")
    with pytest.raises(GdalabError, match=r"directory config-only.*model\.safetensors") as error:
        load_classifier("hf:config-only")
    assert "huggingface.co" not in str(error.value)
    monkeypatch.setattr(transformers.AutoConfig, "from_pretrained", raise_offline)
    for location, message in {
        "output": r"no config\.json. Did you mean hf:output.checkpoint-5",
        "output/checkpoint-6": "no model directory",
        "./outptu": "no model directory",
        "outptu": "no model directory",
        str(tmp_path / "outptu"): "no model directory",
    }.items():
        with pytest.raises(GdalabError, match=message):
            load_classifier(f"hf:{location}")


def test_classifier_name_holds_no_absolute_path(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("USERPROFILE", str(tmp_path))
    create_transformers_model("vit").save_pretrained(tmp_path / "vit")
    for location in (tmp_path / "vit", "~/vit/"):
        assert load_classifier(f"hf:{location}", size=16, mean=0, std=1).name == "hf:vit"
    weights_path = tmp_path / "clip.pt"
    open_clip.add_model_config(Path(__file__).with_name("tiny-clip.json"))
    torch.save(open_clip.create_model("tiny-clip").state_dict(), weights_path)
    classifier = load_classifier(f"open_clip:tiny-clip:{weights_path}", ["cat", "dog"])
    assert classifier.name == "open_clip:tiny-clip:clip.pt"


def test_image_of_input_size_is_not_resized():
    network, image = tiny_network().eval(), Image.effect_noise((32, 32), 40)
    x = load_image(image, None)
    torch.testing.assert_close(load_classifier(network, size=32, crop=0.8)(x), network(x).detach())
