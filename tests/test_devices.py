"""The device placement of tensors, checked with a mock GPU."""

from types import SimpleNamespace

import pytest
import torch
from conftest import random_images, tiny_clip_model, tiny_network, tiny_prior
from fake_device import DEVICE, DeviceMismatch, FakeDevice, is_on_device

import gdalab
from gdalab.plot.images import adaptation_figure
from gdalab.utils import device as device_module
from gdalab.utils.device import Runtime
from gdalab.utils.errors import GdalabWarning
from gdalab.widgets.inputs import register_object
from gdalab.widgets.recording import Recorder, View

SETTINGS = {
    "gda": {"views": 2},
    "gda-paper": {"views": 2, "style_crops": 1, "steps": 2},
    **{name: {"steps": 2} for name in ("dda", "diffpure")},
    **{name: {"views": 4} for name in ("memo", "tpt", "tps", "zero")},
    **{name: {"margin": 1.0} for name in ("eta", "sar", "deyo")},
}


@pytest.fixture(scope="module", autouse=True)
def report_torch_version_with_mps_support():
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr("torch.__version__", device_module.MIN_TORCH_VERSION_FOR_MPS)
        yield


@pytest.fixture
def device(monkeypatch):
    monkeypatch.setenv("GDALAB_DEVICE", str(DEVICE))
    with FakeDevice():
        yield DEVICE


@pytest.fixture(scope="module")
def device_clip():
    with FakeDevice():
        return tiny_clip_model(device=str(DEVICE))


def make_noisy_images(count, size):
    return gdalab.corrupt(random_images(count, size), "gaussian_noise", 5)


@pytest.mark.parametrize(
    "invalid_operation",
    [
        lambda x: x + torch.ones(x.shape),
        lambda x: torch.cat([x[:1] * 2, x.cpu()]),
        lambda x: torch.nn.Conv2d(3, 3, 1)(x),
        lambda x: torch.arange(9)[x.flatten(1).argmax(1) % 9],
        lambda x: x.mean(1).numpy(),
    ],
)
def test_fake_device_detects_mixed_devices(device, invalid_operation):
    class FaultyMethod(gdalab.Method):
        def adapt(self, x):
            invalid_operation(x)
            return gdalab.Output(self.classifier(x), x)

    FaultyMethod(gdalab.load_classifier(tiny_network(), device="cpu"))(random_images(2))
    with pytest.raises(DeviceMismatch):
        FaultyMethod(gdalab.load_classifier(tiny_network()))(random_images(2))


def test_fake_device_detects_a_noise_schedule_on_the_cpu(device):
    prior = gdalab.load_prior("photo")
    prior.alpha_bar = prior.alpha_bar.cpu()
    with pytest.raises(DeviceMismatch):
        gdalab.method("unguided", gdalab.load_classifier(tiny_network()), prior=prior)(
            make_noisy_images(1, 16)
        )


@pytest.mark.parametrize("size", [24, 80])
@pytest.mark.parametrize(
    "name", [name for name in gdalab.METHODS if "+" not in name or name == "tent+panda"]
)
def test_every_method_stays_on_the_device(device, device_clip, arrays, name, size):
    settings = dict(SETTINGS.get(name, {}))
    if name in ("auto", "gda", "gda-paper", "unguided", "dda", "diffpure") and size <= 64:
        settings["prior"] = tiny_prior()
    if name == "auto":
        settings |= {"photographs": True, "offset": 0.5}
    if name.startswith("gda"):
        settings["style_model"] = device_clip
    if name in ("svp", "cvp"):
        settings |= {"clean": arrays, "epochs": 1}
    classifier = gdalab.load_classifier(tiny_network()) if name in ("bn", "memo") else device_clip
    output = gdalab.method(name, classifier, **settings)(make_noisy_images(3, size))
    assert is_on_device(output.logits) and is_on_device(output.images)
    assert output.logits.isfinite().all()


@pytest.mark.parametrize("clean", [None, random_images(20)])
def test_auto_outputs_stay_on_the_device(device, clean):
    network = tiny_network()
    torch.optim.swa_utils.update_bn([random_images(20)], network)
    x = 0.1 * random_images(3)
    output = gdalab.method("auto", network, clean=clean, prior="photo")(x)
    assert is_on_device(output.logits) and is_on_device(output.left_alone)
    assert "own images" not in output.reasons[0]


def test_evaluation_figures_and_app_copy_results_to_the_cpu(device, arrays):
    classifier = gdalab.load_classifier(tiny_network(), list("abcd"))
    rows = gdalab.evaluate(arrays, classifier, ["tent", "unguided:prior=photo"], progress=False)
    assert len(rows) == 3 * 24
    x = make_noisy_images(1, 16)
    assert adaptation_figure(classifier, {"input": x}, classifier(x)).axes
    view = View(
        "cat", 0, 88, "fog", 3, register_object("classifier", classifier), (), (("style", 0),)
    )
    *_, recording = Recorder().record(view)
    assert recording.progress == 1


def test_training_stays_on_the_device(device, tmp_path, monkeypatch):
    class CpuGenerator(torch.Generator):  # FakeDevice doesn't intercept this constructor
        def __new__(cls, device=None):
            return super().__new__(cls, "cpu")

    monkeypatch.setattr("torch.Generator", CpuGenerator)
    prior = gdalab.train_prior(random_images(12), tmp_path, steps=2, progress=False)
    assert all(map(is_on_device, prior.unet.parameters()))


def test_error_names_the_devices_of_prior_and_classifier(device):
    prior = gdalab.load_prior("photo", device="cpu")
    with pytest.raises(gdalab.GdalabError, match="prior is on cpu and the classifier on mps"):
        gdalab.method("unguided", gdalab.load_classifier(tiny_network()), prior=prior)


@pytest.mark.parametrize(
    ("version", "expected"), [("2.11.0", "cpu"), ("2.13.1+cpu", "cpu"), ("2.14.0", "mps")]
)
def test_mps_is_selected_only_with_a_supported_torch_version(monkeypatch, version, expected):
    monkeypatch.delenv("GDALAB_DEVICE")
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr("torch.backends.mps.is_available", lambda: True)
    monkeypatch.setattr("torch.__version__", version)
    with FakeDevice():
        assert Runtime.choose().device.type == expected


def test_explicit_mps_raises_with_an_unsupported_torch_version(device, monkeypatch):
    monkeypatch.setattr("torch.__version__", "2.13.0")
    with pytest.raises(gdalab.GdalabError, match=r"Install torch 2\.14"):
        Runtime.choose("mps")


def mock_cuda(monkeypatch, capability, architectures):
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.get_device_capability", lambda device: capability)
    monkeypatch.setattr("torch.cuda.get_arch_list", architectures.split)


@pytest.mark.parametrize(
    ("capability", "architectures", "expected"),
    [
        ((6, 1), "sm_75 sm_80 sm_120 compute_120", "cpu"),
        ((7, 0), "sm_75 sm_80", "cpu"),
        ((7, 5), "sm_75 sm_80", "cuda"),
        ((8, 9), "sm_75 sm_86 sm_90a", "cuda"),
        ((12, 0), "sm_75 sm_90", "cpu"),
        ((12, 0), "sm_75 compute_90", "cuda"),
        ((12, 1), "sm_120", "cuda"),
        ((9, 4), "gfx90a gfx942", "cuda"),
    ],
)
def test_cuda_is_selected_only_if_torch_has_kernels(
    monkeypatch, capability, architectures, expected
):
    mock_cuda(monkeypatch, capability, architectures)
    assert device_module._detect_device() == expected


def test_gpu_without_kernels_warns_by_default_and_raises_if_requested(monkeypatch):
    monkeypatch.delenv("GDALAB_DEVICE")
    mock_cuda(monkeypatch, (6, 1), "sm_75")
    with pytest.warns(GdalabWarning, match="Using the CPU.*sm_61"):
        assert Runtime.choose().device.type == "cpu"
    monkeypatch.setattr(
        "torch.empty", lambda size, device: SimpleNamespace(device=torch.device(device))
    )
    with pytest.raises(gdalab.GdalabError, match="no kernels for this GPU"):
        Runtime.choose("cuda")


@pytest.mark.parametrize(
    ("name", "expected"), [("cuda", "cuda:3"), ("cuda:1", "cuda:1"), ("cpu", "cpu")]
)
def test_local_rank_selects_the_gpu(monkeypatch, name, expected):
    monkeypatch.setenv("LOCAL_RANK", "3")
    monkeypatch.setattr("torch.cuda.device_count", lambda: 4)
    assert device_module._resolve_local_gpu(name) == expected


def test_ddim_step_makes_no_host_to_device_copy(device, monkeypatch):
    classifier = gdalab.load_classifier(tiny_network())
    unguided = gdalab.method("unguided:steps=3", classifier, prior=tiny_prior())
    steps = unguided.steps(make_noisy_images(1, 40))
    next(steps)
    for constructor in ("torch.as_tensor", "torch.tensor", "torch.from_numpy"):
        monkeypatch.setattr(constructor, None)
    assert len(list(steps)) == 2
