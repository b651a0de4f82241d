import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import random_images, write_images
from filelock import FileLock
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import load_file
from torch.nn import functional as F
from torchvision.transforms.v2.functional import gaussian_blur

import gdalab
from gdalab import GdalabError
from gdalab.cli import main
from gdalab.denoising import denoise, psnr
from gdalab.models.prior_io import FORMAT_1_NETWORK
from gdalab.models.unet import UNet
from gdalab.training.data import BatchRandom, CropSampler, get_median_side
from gdalab.training.optim import orthogonalize
from gdalab.training.trainer import PerceptualLoss, Trainer, draw_sigmas, make_noisy_inputs
from gdalab.utils.device import Runtime

FIXTURES = Path(__file__).parent / "fixtures" / "priors"
CPU = torch.device("cpu")
X = random_images(12, 8)


def train(data, out, **settings):
    return gdalab.train_prior(data, out, **{"steps": 2, "progress": False} | settings)


def read_weights(directory):
    return (directory / "weights.safetensors").read_bytes()


@pytest.fixture
def directory(tmp_path):
    return write_images(tmp_path / "clean", [f"{index}.png" for index in range(12)], size=8)


def test_a_prior_learns_its_domain(tmp_path):
    """Stripes: a prior that knows them can average along each, which one for photographs won't."""
    generator = torch.Generator().manual_seed(0)
    x = torch.rand(300, 1, 1, 16, generator=generator).round().expand(-1, 3, 16, -1)
    trained = train(x[20:], tmp_path, steps=120, preview=True)
    noisy = x[:20] + 0.6 * torch.randn(20, 3, 16, 16, generator=generator)
    trained_result, photo = (
        denoise(prior, noisy, 0.6) for prior in (trained, gdalab.load_prior("photo"))
    )
    assert psnr(trained_result, x[:20]).mean() > psnr(photo, x[:20]).mean() + 3
    assert Image.open(tmp_path / "preview.png").height > 500


@pytest.mark.parametrize("settings", [{}, {"degrade": True, "augment": True}], ids=str)
def test_training_is_seeded_and_preserves_the_global_random_state(tmp_path, settings):
    state = torch.get_rng_state()
    train(X, tmp_path / "first", **settings)
    with torch.inference_mode():
        train(X, tmp_path / "again", **settings)
    train(X, tmp_path / "other", seed=1, **settings)
    assert (
        read_weights(tmp_path / "first")
        == read_weights(tmp_path / "again")
        != read_weights(tmp_path / "other")
    )
    assert torch.equal(torch.get_rng_state(), state)


def test_a_killed_run_resumes_to_the_same_weights(directory, tmp_path, monkeypatch):
    out = tmp_path / "killed"
    script = (
        "import sys, gdalab.training.train as run; run.CHECKPOINT_SECONDS = 0; "
        "run.train_prior(*sys.argv[1:], steps=25, progress=False)"
    )
    with subprocess.Popen([sys.executable, "-c", script, directory, out]) as process:
        while process.poll() is None and not (out / "checkpoint.pt").exists():
            time.sleep(0.02)
        process.send_signal(signal.SIGKILL)
    with pytest.raises(GdalabError, match="Repeat its training command"):
        gdalab.load_prior(out)

    train(directory, tmp_path / "whole", steps=25)
    steps, step = [], Trainer.step
    monkeypatch.setattr(Trainer, "step", lambda *args: steps.append(1) or step(*args))
    train(directory, out, steps=25)
    assert 0 < len(steps) < 25 and read_weights(out) == read_weights(tmp_path / "whole")
    assert not (out / "checkpoint.pt").exists()


def test_every_kind_of_data_gives_the_same_prior(tmp_path):
    pixels = (X * 255).round().byte().permute(0, 2, 3, 1).numpy()
    np.savez(tmp_path / "plain.npz", images=pixels)
    np.savez(tmp_path / "labelled.npz", images=pixels, labels=np.arange(12) % 2)
    flat = write_images(tmp_path / "flat", [f"{index:02}.png" for index in range(12)], size=8)
    nested = [f"class {index // 6}/é {index:02}.PNG" for index in range(12)]
    classes = write_images(tmp_path / "classes", nested, size=8)
    (flat / "._00.png").write_text("a Mac's leftovers")
    (flat / "notes.txt").write_text("not an image")
    sources = [pixels, tmp_path / "plain.npz", f"{tmp_path}/labelled.npz[0:12]", flat, classes]
    train(X, tmp_path / "expected")
    for index, data in enumerate([*sources, gdalab.load_dataset(classes)]):
        train(data, tmp_path / str(index))
        assert read_weights(tmp_path / str(index)) == read_weights(tmp_path / "expected"), data


def test_the_command_writes_what_methods_load(directory, classifier, monkeypatch, capsys):
    monkeypatch.chdir(directory)
    for _ in range(2):  # the second time, the preview lies among the images
        assert main("train-prior . --out prior --steps 2 --augment --preview".split()) == 0
    assert "preview.png" in capsys.readouterr().out
    for name in ("gda:style=0", "auto:photographs=True", "dda:steps=2"):
        assert gdalab.method(f"{name}:prior=prior/", classifier)(X).logits.isfinite().all()


def test_a_directory_trained_again_is_not_mistaken_for_its_former_prior(
    tmp_path, arrays, classifier
):
    def run():
        name = f"unguided:prior={tmp_path / 'prior'}"
        gdalab.evaluate(arrays, classifier, name, limit=2, out=tmp_path / "run", progress=False)

    train(X, tmp_path / "prior")
    run()
    (tmp_path / "prior").rename(tmp_path / "former")
    train(X, tmp_path / "prior", seed=1)
    with pytest.raises(GdalabError, match="different settings"):
        run()


def test_nothing_is_overwritten(tmp_path):
    train(X, tmp_path)
    before = read_weights(tmp_path)
    with pytest.raises(GdalabError, match="trained with steps=2"):
        train(X, tmp_path, steps=3)
    with pytest.raises(GdalabError, match="on other images"):
        train(1 - X, tmp_path)
    with FileLock(tmp_path / ".lock"), pytest.raises(GdalabError, match="Another run"):
        train(X, tmp_path)
    (tmp_path / "prior.json").unlink()
    with pytest.raises(GdalabError, match=r"another weights\.safetensors"):
        train(X, tmp_path)
    assert read_weights(tmp_path) == before


@pytest.mark.parametrize(
    ("data", "settings", "cause"),
    [
        (X[:9], {}, "at least 10 images, and the data has 9"),
        (X[0].permute(1, 2, 0), {}, "not a batch"),
        (255 * X, {}, "Divide by 255"),
        ("nowhere/", {}, "nowhere"),
        ("samples", {}, "has 5"),
        ({}, {}, "dict"),
        (X, {"steps": 0}, "steps"),
        (X, {"steps": 10**9}, "steps"),
        (X, {"seed": -1}, "seed"),
        (X, {"augment": "no"}, "augment"),
        (X, {"degrade": "False"}, "degrade"),
        (X, {"perceptual_weight": -1}, "perceptual_weight"),
        (X, {"batch_size": 0}, "batch_size"),
        (X, {"crop_size": 10**4}, "crop_size"),
        (X, {"init": "foto"}, "Did you mean photo"),
    ],
)
def test_invalid_input_is_refused_before_writing(tmp_path, data, settings, cause):
    with pytest.raises(GdalabError, match=cause):
        train(data, tmp_path, **settings)
    assert not os.listdir(tmp_path)


def test_unreadable_images_are_named_before_training(directory, tmp_path):
    (directory / "empty.jpg").touch()
    (directory / "3.png").write_bytes((directory / "3.png").read_bytes()[:60])
    with pytest.raises(GdalabError, match=r"unreadable images \(2\).*3\.png.*empty\.jpg"):
        train(directory, tmp_path / "prior")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("prior.json", json.dumps({"format_version": 3}), "format version 3"),
        ("prior.json", "[", r"prior\.json is damaged"),
        ("weights.safetensors", "cut", r"weights\.safetensors is damaged"),
    ],
)
def test_a_damaged_or_newer_directory_is_named(tmp_path, name, content, cause):
    train(X, tmp_path)
    (tmp_path / name).write_text(content)
    with pytest.raises(GdalabError, match=cause):
        gdalab.load_prior(tmp_path)


def test_a_damaged_checkpoint_is_named(tmp_path):
    train(X, tmp_path)
    (tmp_path / "weights.safetensors").unlink()
    (tmp_path / "checkpoint.pt").write_bytes(b"PK\3\4 cut short")
    with pytest.raises(GdalabError, match=r"checkpoint\.pt is damaged"):
        train(X, tmp_path)


def test_a_path_is_never_a_built_in_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert train(X, "photo").name == gdalab.load_prior(Path("photo")).name != "photo"
    assert gdalab.load_prior("photo").name == "photo"


@given(
    st.lists(st.tuples(st.integers(1, 150), st.integers(1, 150)), min_size=1),
    st.booleans(),
)
def test_images_of_any_sizes_make_a_batch(sizes, augment):
    images = [Image.new("RGB", size, (128, 128, 128)) for size in sizes]
    side = min(64, get_median_side(images))
    x = CropSampler(images, CPU).sample(5, side, augment, BatchRandom(0, 0, CPU))
    assert x.shape == (5, 3, side, side) and x.min() > 0.3


def test_crops_are_windows_of_the_images():
    images = [random_images(1, 11, 14, seed=1), random_images(1, 9, 8, seed=2)]
    windows = torch.cat([F.unfold(image, 6)[0].T for image in images])
    sampler = CropSampler([gdalab.to_pil(image) for image in images], CPU)
    crops = sampler.sample(50, 6, False, BatchRandom(0, 0, CPU)).flatten(1)
    errors = (crops[:, None] - windows).abs().amax(2)
    assert errors.amin(1).max() < 1e-6 and len(errors.argmin(1).unique()) > 20


def test_the_noise_levels_are_as_documented():
    sigmas = draw_sigmas(torch.empty(10_000), BatchRandom(0, 0, CPU))
    assert np.quantile(sigmas, [0.25, 0.75, 0.98]) == pytest.approx([0.22, 0.73, 3.5], rel=0.04)


def test_noise_is_the_only_corruption_without_degrade():
    """With mid-gray images, any other corruption would correlate the error with the image."""
    clean = 0.3 * (2 * random_images(400, 32) - 1)
    noisy, sigma = make_noisy_inputs(clean, BatchRandom(0, 0, CPU))
    noise = (noisy - clean) / sigma
    low_noise = sigma.flatten() < 0.3
    assert abs(np.corrcoef(noise[low_noise].flatten(), clean[low_noise].flatten())[0, 1]) < 0.02
    assert noise.std((1, 2, 3)).min() > 0.45 and noise.std((1, 2, 3)).max() < 1.25


def test_init_starts_from_that_priors_weights(tmp_path):
    clean = gdalab.load_sample("cat", 64)
    noisy = clean + 0.2 * torch.randn(clean.shape, generator=torch.Generator().manual_seed(0))
    photo = gdalab.load_prior("photo")
    before = {name: value.clone() for name, value in photo.unet.state_dict().items()}
    tuned = train(X, tmp_path / "tuned", init=photo)
    from_random = train(X, tmp_path / "from_random")
    assert (
        psnr(denoise(tuned, noisy, 0.2), clean) > psnr(denoise(from_random, noisy, 0.2), clean) + 4
    )
    assert all(torch.equal(value, before[name]) for name, value in photo.unet.state_dict().items())
    with pytest.raises(GdalabError, match="trained with init=photo"):
        train(X, tmp_path / "tuned")


def test_init_records_no_path_and_needs_a_trained_prior(tmp_path, prior):
    train(X, tmp_path, init=FIXTURES / "format_1")
    assert str(FIXTURES) not in (tmp_path / "prior.json").read_text()
    with pytest.raises(GdalabError, match="init must be"):
        train(X, tmp_path / "other", init=prior)


@pytest.mark.real
def test_the_perceptual_loss_prefers_detail_to_blur_of_equal_squared_error():
    clean = 2 * gdalab.load_sample("cat", 128) - 1
    blurred = gaussian_blur(clean, 13, 2.0)
    brighter = clean + (blurred - clean).square().mean().sqrt()
    loss = PerceptualLoss(Runtime.choose(precision="fp32"))
    values = loss(torch.cat([clean, brighter, blurred]), clean, BatchRandom(0, 0, CPU))
    assert values[0].abs() < 1e-4 and 10 * values[1] < values[2]


@pytest.mark.real
def test_the_command_fine_tunes_with_every_option(directory, tmp_path):
    options = "--steps 2 --init photo --degrade --batch-size 3 --crop-size 8".split()
    for weight in ("0", "6"):
        output = ["--out", str(tmp_path / weight), "--perceptual-weight", weight]
        assert main(["train-prior", str(directory), *output, *options]) == 0
    assert read_weights(tmp_path / "0") != read_weights(tmp_path / "6")
    training = json.loads((tmp_path / "6" / "prior.json").read_text())["training"]
    assert (training["init"], training["degrade"], training["batch_size"]) == ("photo", True, 3)


def test_a_prior_directory_of_format_1_gives_the_same_images():
    """Release 0.9.0 wrote the directory and the expected outputs."""
    expected = load_file(FIXTURES / "format_1_outputs.safetensors")
    prior = gdalab.load_prior(FIXTURES / "format_1", precision="fp32")
    denoised = denoise(prior, expected["noisy"], 0.2)
    features = prior.features(2 * expected["noisy"] - 1)[0]
    torch.testing.assert_close(denoised, expected["denoised"], atol=1e-5, rtol=0)
    torch.testing.assert_close(features, expected["features"], atol=1e-3, rtol=0)


def test_an_unfinished_prior_directory_of_format_1_resumes(tmp_path):
    train(X, tmp_path)
    training = json.loads((tmp_path / "prior.json").read_text())["training"]
    format_1_keys = ["steps", "seed", "size", "augment", "images", "pixels"]
    record = {"format_version": 1, "training": {key: training[key] for key in format_1_keys}}
    (tmp_path / "prior.json").write_text(json.dumps(record))
    (tmp_path / "weights.safetensors").unlink()
    state = Trainer(UNet(**FORMAT_1_NETWORK), 0, Runtime.choose()).state_dict()
    state |= {"unet": load_file(FIXTURES / "format_1" / "weights.safetensors"), "done": 1}
    torch.save(state, tmp_path / "checkpoint.pt")

    resumed = train(X, tmp_path).unet.downsample[0].weight.float()
    assert 0 < (resumed - state["unet"]["shrink.0.weight"]).abs().max() < 0.01


@given(st.integers(2, 40), st.integers(45, 90), st.booleans())
def test_muon_steps_along_the_singular_vectors(rows, columns, tall):
    matrix = torch.randn(rows, columns, generator=torch.Generator().manual_seed(0))
    matrix = matrix.T if tall else matrix
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    assert torch.linalg.matrix_norm(orthogonalize(matrix) - left @ right, ord=2) < 0.35


def test_prior_directory_holds_no_image_by_default(tmp_path):
    train(random_images(10), tmp_path)
    names = {path.name for path in tmp_path.iterdir()} - {".lock"}
    assert names == {"prior.json", "weights.safetensors"}
