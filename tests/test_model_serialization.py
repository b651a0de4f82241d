"""Every kind of classifier survives torch.save, copy.deepcopy and torch.export."""

import copy
import io

import pytest
import timm
import torch
import torchvision
import transformers
from conftest import random_images, tiny_clip_model, tiny_network
from PIL import ImageOps
from torch import nn
from torchvision import transforms as T
from torchvision.transforms import v2

from gdalab import GdalabError, grad_cam, load_classifier

TRANSFORMS = {
    "resize and crop": T.Compose(
        [T.Resize(37), T.CenterCrop(32), T.ToTensor(), T.Normalize(0.5, 0.25)]
    ),
    "lambda": T.Compose([T.Resize((24, 40)), T.ToTensor(), T.Lambda(lambda x: 255 * x.flip(0))]),
    "shorter side": T.Compose([T.Resize(32), T.Grayscale(3), T.ToTensor()]),
    "v2": v2.Compose([v2.ToImage(), v2.Resize((32, 32)), v2.ToDtype(torch.float32, scale=True)]),
    "timm": timm.data.create_transform(48, crop_pct=0.9, interpolation="bicubic"),
    "weights": torchvision.models.ResNet50_Weights.DEFAULT.transforms(),
}


def load_transformers_classifier():
    config = transformers.ViTConfig(
        image_size=16, patch_size=8, hidden_size=8, num_hidden_layers=1, num_attention_heads=1
    )
    processor = transformers.ViTImageProcessor(size={"height": 16, "width": 16})
    return load_classifier(transformers.ViTForImageClassification(config), transform=processor)


def load_flattening_classifier():
    transform = T.Compose([T.Resize((8, 8)), T.ToTensor(), lambda x: x.view(-1)])
    return load_classifier(nn.Linear(192, 3), transform=transform)


LOADERS = {
    "named": lambda: load_classifier("resnet50", pretrained=False, precision="fp32", size=32),
    "timm": lambda: load_classifier("test_vit", pretrained=False, precision="fp32"),
    "torchvision": lambda: load_classifier(torchvision.models.squeezenet1_1(), size=32),
    "transformers": load_transformers_classifier,
    "clip": tiny_clip_model,
    "module": lambda: load_classifier(tiny_network()),
    "bf16": lambda: load_classifier(tiny_network(), size=16, precision="bf16"),
    "groups": lambda: load_classifier(tiny_network(), {"a": [0, 2], "b": [1]}),
    "flattening transform": load_flattening_classifier,
} | {
    f"{name} transform": lambda name=name: load_classifier(
        tiny_network(), transform=TRANSFORMS[name]
    )
    for name in TRANSFORMS
}


@pytest.fixture(scope="module", params=LOADERS)
def any_classifier(request):
    torch.manual_seed(0)
    return LOADERS[request.param]()


def save_and_load(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=False, **options)


@pytest.mark.parametrize("duplicate", [save_and_load, copy.deepcopy])
def test_duplicate_has_identical_logits_and_fingerprint(any_classifier, duplicate):
    x = random_images(2, 45, 60)
    expected = any_classifier(x)
    duplicated = duplicate(any_classifier)
    assert duplicated(x).equal(expected)
    assert duplicated.classes == any_classifier.classes
    assert duplicated.compute_fingerprint() == any_classifier.compute_fingerprint()


def test_exported_program_matches_for_any_batch_size(any_classifier):
    x = random_images(23, 45, 61)  # more than one chunk
    dynamic_shapes = ({0: torch.export.Dim("batch")},)
    program = torch.export.export(any_classifier, (x[:2],), dynamic_shapes=dynamic_shapes)
    file = io.BytesIO()
    torch.export.save(program, file)
    exported = torch.export.load(file).module()
    expected = any_classifier(x)  # after the export, which must leave no fake tensor in a cache
    assert type(expected) is torch.Tensor
    tolerance = 0.01 * float(expected.abs().max())
    for batch_size in (1, 23):
        actual = exported(x[:batch_size])
        torch.testing.assert_close(actual, expected[:batch_size], atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    "step",
    [
        lambda image: ImageOps.pad(image, (32, 32)),
        T.Resize((32, 32), T.InterpolationMode.NEAREST),
        ImageOps.mirror,
    ],
)
def test_export_rejects_a_transform_without_a_tensor_equivalent(step):
    classifier = load_classifier(tiny_network(), transform=T.Compose([step, T.ToTensor()]))
    with pytest.raises(GdalabError, match="can't be exported for images of 45×60"):
        torch.export.export(classifier, (random_images(2, 45, 60),))


def test_map_location_updates_the_runtime_device(classifier):
    assert save_and_load(classifier, map_location="meta").runtime.device.type == "meta"


def test_original_layers_identify_layers_of_a_copy_but_are_not_saved():
    network, x = tiny_network(), random_images(1)
    classifier = load_classifier(network)
    expected = grad_cam(classifier, x, layer="0")
    assert grad_cam(copy.deepcopy(classifier), x, layer=network[0]).equal(expected)
    loaded = save_and_load(classifier)
    assert grad_cam(loaded, x, layer="0").equal(expected)
    with pytest.raises(GdalabError, match="unrelated"):
        grad_cam(loaded, x, layer=network[0])


def test_loaded_clip_encodes_new_class_names(clip):
    x, names = random_images(2), ["cat", "dog"]
    assert save_and_load(clip).with_classes(names)(x).equal(clip.with_classes(names)(x))
