import contextlib
import json
import os

import pytest
import torch
from conftest import random_images, tiny_prior, tiny_unet
from diffusers import DDPMPipeline, DDPMScheduler
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from gdalab import GdalabError, load_prior, load_sample, method
from gdalab.denoising import estimate_noise, find_matching_level
from gdalab.models.adm import convert_adm_checkpoint, create_adm_unet
from gdalab.models.diffusers import DiffusersPrior, Tiling
from gdalab.models.prior import ALPHA_BAR, compute_sigma
from gdalab.utils.device import Runtime

SMALL_ADM = {"size": 32, "channels": (32, 32, 64), "attention_levels": 2, "head_channels": 16}


def test_adm_reproduces_the_authors_network(shared_data):
    unet = convert_adm_checkpoint(
        load_file(shared_data / "adm/small_weights.safetensors"), **SMALL_ADM
    )
    case = load_file(shared_data / "adm/small_io.safetensors")
    assert (unet.eval()(case["x"], case["t"]).sample - case["output"]).abs().max() < 1e-4


def test_the_papers_gda_runs_on_the_adm_architecture(classifier, clip):
    prior = DiffusersPrior("adm", create_adm_unet(**SMALL_ADM), DDPMScheduler(), Runtime.choose())
    gda = method("gda-paper:views=2:style_crops=1", classifier, prior=prior, style_model=clip)
    steps = list(gda.steps(random_images(1, 28)))
    assert all(g.isfinite().all() and g.any() for step in steps for g in step.gradients.values())


def test_adm_maps_every_full_size_tensor(shared_data):
    shapes = json.loads((shared_data / "adm/256x256_uncond_shapes.json").read_text())
    state = {key: torch.empty(shape, device="meta") for key, shape in shapes.items()}
    assert convert_adm_checkpoint(state).num_parameters() == sum(
        tensor.numel() for tensor in state.values()
    )
    with pytest.raises(GdalabError, match="extra"):
        convert_adm_checkpoint(state | {"other.weight": torch.zeros(1)})


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_invalid_checkpoints_are_refused(tmp_path):
    cases = {
        "class-conditional": {"label_emb.weight": torch.zeros(1)},
        "doesn't match": {"input_blocks.0.0.weight": torch.zeros(1)},
        "pickled code": Payload(tmp_path / "ran"),
    }
    for cause, content in cases.items():
        torch.save(content, tmp_path / "model.pt")
        with pytest.raises(GdalabError, match=cause):
            load_prior(tmp_path / "model.pt")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [({"num_class_embeds": 3}, "class-conditional"), ({"in_channels": 4}, "latent")],
)
def test_unsupported_diffusers_models_are_refused(tmp_path, changes, cause):
    DDPMPipeline(tiny_unet(**changes), DDPMScheduler()).save_pretrained(tmp_path)
    with pytest.raises(GdalabError, match=cause):
        load_prior(tmp_path)


def make_cosine_scheduler(steps, **options):
    return DDPMScheduler(steps, beta_schedule="squaredcos_cap_v2", clip_sample=False, **options)


@pytest.mark.parametrize("kind", ["epsilon", "v_prediction", "sample"])
def test_diffusers_directory_uses_its_own_timestep(tmp_path, kind):
    scheduler, unet, x_t = (
        make_cosine_scheduler(200, prediction_type=kind),
        tiny_unet().eval(),
        random_images(1),
    )
    DDPMPipeline(unet, scheduler).save_pretrained(tmp_path)
    prior = load_prior(tmp_path, precision="fp32")
    # A pair of levels that happen to hold the same noise under both schedules.
    gaps = (ALPHA_BAR[100:400, None] - scheduler.alphas_cumprod).abs()
    level, model_time = divmod(int(gaps.argmin()), 200)
    alpha_bar = ALPHA_BAR[100 + level]
    noise, _ = prior.predict(x_t, torch.tensor([100 + level]))
    expected = scheduler.step(unet(x_t, model_time).sample, model_time, x_t).pred_original_sample
    x0 = (x_t - (1 - alpha_bar).sqrt() * noise) / alpha_bar.sqrt()
    torch.testing.assert_close(x0, expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    "scheduler",
    [
        DDPMScheduler(),
        make_cosine_scheduler(1000),
        make_cosine_scheduler(4000),
        DDPMScheduler(beta_schedule="scaled_linear", beta_start=1e-4, beta_end=0.012),
        DDPMScheduler(rescale_betas_zero_snr=True),
    ],
)
def test_a_level_is_the_same_noise_under_any_schedule(classifier, scheduler):
    unet, times, x = tiny_unet(sample_size=64), [], random_images(1, 64)
    unet.register_forward_pre_hook(lambda _, inputs: times.append(float(inputs[1])))
    prior = DiffusersPrior("any", unet, scheduler, Runtime.choose())
    step = next(method("dda", classifier, prior=prior).steps(x))
    noise = (2 * step.x_t - 1) / ALPHA_BAR[505].sqrt() - (2 * x - 1)
    assert float(noise.std()) / 2 == pytest.approx(1.77, rel=0.02)
    model_std = compute_sigma(scheduler.alphas_cumprod[round(times[0])]) / 2
    assert float(model_std) == pytest.approx(1.77, rel=0.01)


def test_the_levels_are_ddpms(prior):
    assert torch.equal(ALPHA_BAR, DDPMScheduler().alphas_cumprod)
    assert torch.equal(prior.model_times, torch.arange(1000.0)) and prior.max_level == 999


def test_a_level_beyond_a_short_schedule_is_refused(classifier):
    prior = DiffusersPrior("short", tiny_unet(), DDPMScheduler(100), Runtime.choose())
    with pytest.raises(GdalabError, match=r"t0 .* from 0 to 31\d"):
        method("dda", classifier, prior=prior)


SKIP_BLOCKS = {
    "block_out_channels": (32, 32),
    "down_block_types": ("SkipDownBlock2D", "AttnSkipDownBlock2D"),
    "up_block_types": ("AttnSkipUpBlock2D", "SkipUpBlock2D"),
}


@pytest.mark.parametrize(
    "changes",
    [
        {"sample_size": None},
        {"sample_size": (16, 24)},
        {"time_embedding_type": "fourier"},
        {"time_embedding_type": "learned", "num_train_timesteps": 1000},
        {"center_input_sample": True},
        {"down_block_types": ("DownBlock2D",) * 2, "up_block_types": ("UpBlock2D",) * 2},
        SKIP_BLOCKS,
        SKIP_BLOCKS | {"time_embedding_type": "fourier", "center_input_sample": True},
    ],
    ids=str,
)
def test_any_unet_guides_and_gives_its_own_features(tmp_path, classifier, changes):
    DDPMPipeline(tiny_unet(**changes), make_cosine_scheduler(1000)).save_pretrained(tmp_path)
    gda = method("gda-paper:views=2:style=0", classifier, prior=tmp_path)
    for step in gda.steps(random_images(2, 21, 30)):
        assert step.x0.isfinite().all() and step.gradients["content"].isfinite().all()

    x, prior, outputs = random_images(1), gda.prior, []
    features = prior.features(x)[-1]
    prior.unet.down_blocks[1].register_forward_hook(lambda _, __, out: outputs.append(out[0]))
    prior.unet(x, prior.model_times[0])
    torch.testing.assert_close(features, outputs[0].permute(0, 2, 3, 1), atol=1e-4, rtol=0)


def test_the_papers_prior_is_checked_against_its_checksum(monkeypatch):
    class WrongResponse(contextlib.nullcontext):
        headers = {}  # noqa: RUF012
        status_code = 200

        def __enter__(self):
            return self

        def raise_for_status(self):
            pass

        def iter_content(self, chunk_size):
            return [b"other weights"]

    monkeypatch.delenv("GDALAB_OFFLINE")
    monkeypatch.setattr("requests.get", lambda *_, **__: WrongResponse())
    with pytest.raises(GdalabError, match="checksum"):
        load_prior("adm256")


@pytest.mark.parametrize(
    ("source", "cause"),
    [("foto", "Did you mean photo"), ("prior/", "no prior at"), ("", "Unknown"), (3, "a path")],
)
def test_a_missing_prior_is_named(source, cause):
    with pytest.raises(GdalabError, match=cause):
        load_prior(source)


@given(st.integers(1, 70), st.integers(1, 70), st.integers(0, 4))
def test_tiles_blend_back_to_the_image(height, width, overlap):
    x = torch.rand(2, 3, height, width)
    tiling = Tiling(height, width, 16, overlap, 4, x.device)
    torch.testing.assert_close(tiling.blend_tiles(tiling.split_images(x)), x)


def test_recomputed_gradients_are_the_same(monkeypatch):
    prior, x, gradients = tiny_prior(), random_images(1, 170).requires_grad_(), []
    for rows in (1, 10_000):
        monkeypatch.setattr("gdalab.models.diffusers.MAX_GRADIENT_BATCH_SIZE", rows)
        gradients += torch.autograd.grad(prior.predict(x, torch.tensor([9]))[0].square().sum(), x)
    torch.testing.assert_close(*gradients)


@given(st.floats(0.03, 0.4))
def test_noise_is_measured_and_matched(std):
    x = random_images(1, 128) + std * torch.randn(
        1, 3, 128, 128, generator=torch.Generator().manual_seed(0)
    )
    alpha_bar = DDPMScheduler().alphas_cumprod
    level = alpha_bar[find_matching_level(alpha_bar, estimate_noise(x))]
    assert float(((1 - level) / level).sqrt() / 2) == pytest.approx(std, rel=0.08)


@pytest.mark.real
def test_the_small_prior_denoises_without_seams(resnet):
    clean = load_sample("cat", 116)
    noisy = (
        clean + 0.15 * torch.randn(clean.shape, generator=torch.Generator().manual_seed(0))
    ).clamp(0, 1)
    error = method("unguided:steps=1:selector=none:prior=small", resnet)(noisy).images - clean
    assert error.square().mean().sqrt() < 0.05
    column_differences = error.diff(dim=3).abs().mean((0, 1, 2))
    borders = [column - 1 for start in (28, 56, 84) for column in (start, start + 4)]
    assert column_differences[borders].mean() < 1.2 * column_differences.mean()
