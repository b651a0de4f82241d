"""One small model of each timm and torchvision family matches its library and has a Grad-CAM.

A seeded sample runs by default. `make test-families` runs them all.
"""

import os
import random
import re

import pytest
import timm
import torch
from torch import nn
from torchvision import models

from gdalab import GdalabError, grad_cam, load_classifier, load_sample, to_pil

TIMM_MODELS = """
    beit_base_patch16_224 halonet_h1 mobileone_s1 cait_xxs24_224 coat_tiny convit_tiny
    convmixer_768_32 convnext_zepto_rms cpubone_nano crossvit_tiny_240 csatv2 cs3darknet_focus_s
    cspnext_tiny davit_tiny deepseek_vit_412m deit_tiny_patch16_224 densenet121 dla46x_c dpn48b
    edgenext_xx_small efficientformer_l1 efficientformerv2_s0 mobilenetv2_035 efficientvim_m1
    efficientvit_b0 efficientvit_m0 emo_1m vit_tiny_patch16_dinov3_qkvb fasternet_t0 fastvit_t8
    focalnet_tiny_srf gcvit_xxtiny gemma4_vit_167m ghostnet_050 hardcorenas_b hgnetv2_b0
    hiera_tiny_224 hieradet_small hrnet_w18_small iformer_t inception_next_atto
    inception_resnet_v2 inception_v3 inception_v4 lcnetv2_small levit_128s lowformer_b0
    mambaout_femto maxvit_pico_rw_256 poolformerv2_s12 gmlp_ti16_224 mobilenetv3_small_050
    mobilenetv5_base mobilevit_xxs mvitv2_tiny naflexvit_base_patch16_gap nasnetalarge
    nest_tiny nextvit_small nf_regnet_b0 pit_ti_224 pnasnet5large pvt_v2_b0 qwen3_vit_88m
    rdnet_tiny regnetx_002 repghostnet_050 repvit_m1 res2next50 resnest14d resnet10t resnetv2_18
    rexnet_100 selecsls42 legacy_seresnet18 sequencer2d_s shvit_s1 skresnet18 starnet_s050
    swiftformer_xs swin_tiny_patch4_window7_224 swinv2_tiny_window16_256 swinv2_cr_tiny_224
    tiny_vit_5m_224 tinynext_t tnt_s_legacy_patch16_224 tresnet_m twins_svt_small vgg11
    visformer_tiny vit_tiny_patch16_224 vit_tiny_r_s16_p8_224 vit_srelpos_small_patch16_224
    samvit_base_patch16_224 vitamin_small_224 volo_d1_224 ese_vovnet19b_slim_dw legacy_xception
    xception41p xcit_nano_12_p8_224
""".split()
TORCHVISION_MODELS = """
    alexnet convnext_tiny densenet121 efficientnet_b0 googlenet inception_v3 maxvit_t mnasnet0_5
    mobilenet_v2 mobilenet_v3_small regnet_y_400mf resnet18 shufflenet_v2_x0_5 squeezenet1_1
    swin_t vgg11 vit_b_16
""".split()
# These families have no small model, so the test reduces their depth.
DEEP_MODELS = ["deepseek_vit_412m", "gemma4_vit_167m", "qwen3_vit_88m"]
# timm's backbone and head split changes the logits of the first three. The last outputs tokens.
ALWAYS_TESTED = ["timm:efficientvit_m0", "timm:shvit_s1", "timm:volo_d1_224", "timm:levit_128s"]
LARGE_MODEL_PATTERN = r"base|large|_\d+m$|hiera|convmixer"


def select_models():
    """A family that a newer library version adds is tested through its first model."""
    timm_models = []
    for family in timm.models.list_modules():
        names = timm.list_models(module=family)
        candidates = [name for name in names if name in TIMM_MODELS] or names
        if candidates:
            timm_models.append(f"timm:{candidates[0]}")
    models_by_family = {}
    for name in sorted(models.list_models(models), key=lambda name: name not in TORCHVISION_MODELS):
        family = models.get_model_builder(name).__module__
        models_by_family.setdefault(family, f"torchvision:{name}")
    torchvision_models = list(models_by_family.values())
    if os.environ.get("GDALAB_ALL_FAMILIES"):
        return timm_models + torchvision_models
    rng = random.Random(0)
    small_models = [name for name in timm_models if not re.search(LARGE_MODEL_PATTERN, name)]
    sample = rng.sample(small_models, 5) + rng.sample(torchvision_models, 3)
    return list(dict.fromkeys(ALWAYS_TESTED + sample))


def simulate_training(model, x):
    """Zero-initialized layers and default BatchNorm statistics would mask most of the network."""
    for weight in model.parameters():
        if weight.abs().max() < 1e-4:
            weight.data.normal_(std=0.02)
    batch_norms = [
        layer for layer in model.modules() if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d)
    ]
    model.eval()
    for layer in batch_norms:
        layer.momentum = 1.0
        layer.training = True
    with torch.no_grad():
        model(x)
    for layer in batch_norms:
        layer.running_var += 0.1 * layer.running_var.mean()  # some variances of 3 images are near 0
    return model.eval()


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("model_id", select_models())
def test_family_matches_library(model_id):
    library, name = model_id.split(":")
    torch.manual_seed(0)
    if library == "timm":
        overrides = {"depth": 2} if name in DEEP_MODELS else {}
        model = timm.create_model(name, num_classes=1000, **overrides)
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    else:
        model = models.get_model(name)
        transform = models.get_model_weights(name).IMAGENET1K_V1.transforms()
    images = [load_sample(sample, None) for sample in ("cat", "espresso", "palace")]
    x = torch.stack([transform(to_pil(image)) for image in images])
    with torch.no_grad():
        expected = simulate_training(model, x)(x[:1])
    if expected.shape != (1, 1000):  # a family of image encoders, which have no classes
        with pytest.raises(GdalabError, match=r"features|scores"):
            load_classifier(model)
        return

    scale = float(expected.abs().max())
    explicit = load_classifier(model, transform=transform)
    try:
        inferred = load_classifier(model)
    except GdalabError as error:  # random weights identify none of several torchvision recipes
        assert "IMAGENET1K_V1.transforms()" in str(error)
        inferred = load_classifier(model, size=x.shape[3])
    torch.testing.assert_close(explicit(images[0]), expected, atol=1e-3 * scale, rtol=0)
    # Without the transform, a few pixels are rounded to an adjacent 8-bit level.
    error = (inferred.encoder.preprocess(images[0]) - x[:1]).abs() / (x.max() - x.min())
    assert error.max() < 3 / 255 and error.mean() < 0.2 / 255
    heatmap = grad_cam(inferred, images[0])
    assert heatmap.shape == (1, *images[0].shape[2:]) and heatmap.max() > 0.99
