"""A fingerprint changes with what determines a result, and with nothing else."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from conftest import random_images, tiny_network
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision import transforms

import gdalab
from gdalab.evaluation.fingerprints import Fingerprinter, FingerprintError

IMPORTS = "import abc, dataclasses, enum, functools, logging, os, numpy as np, torch\n"
# Each defines `f`, whose behavior depends on VALUE.
SOURCES = {
    "constant": "f = lambda x: x * VALUE",
    "global": "k = VALUE\ndef f(x): return [x * k for _ in x]",
    "closure": "f = (lambda k: lambda x: x * k)(VALUE)",
    "default": "def f(x, k=VALUE): return x * k",
    "keyword default": "def f(x, *, k=VALUE): return x * k",
    "recursive helper": "def g(x): return f(x) * VALUE\ndef f(x): return g(x)",
    "cached helper": "@functools.cache\ndef g(): return VALUE\nf = lambda x: x * g()",
    "decorator": "@torch.no_grad()\ndef f(x): return x * VALUE",
    "partial": "f = functools.partial(torch.mul, other=VALUE)",
    "function attribute": "def f(x): return x * f.k\nf.k = VALUE",
    "base class": "class A(abc.ABC): k = VALUE\nclass f(A): pass",
    "property": "class f:\n @property\n def k(self): return VALUE",
    "cached property": "class f:\n @functools.cached_property\n def k(self): return VALUE",
    "static method": "class f:\n @staticmethod\n def k(): return VALUE",
    "dataclass": "@dataclasses.dataclass(slots=True)\nclass A: k: int = 0\nf = A(VALUE)",
    "enum": "class A(enum.Enum): k = VALUE\nf = lambda x: x * A.k.value",
    "omitted state": "class A:\n def __getstate__(self): return {}\nf = A()\nf.k = VALUE",
    "array": "a = np.zeros(5000)\na[2500] = VALUE\nf = lambda x: x * a",
    "tensor": "a = torch.zeros(5000).bfloat16()\na[2500] = VALUE\nf = a.mul",
    "generator": "rng = torch.Generator().manual_seed(VALUE)\nf = lambda: rng",
    "set": "names = {'a', 'b', VALUE}\nf = lambda x: x in names or logging.getLogger('f')",
    "layer option": "f = torch.nn.Sequential(torch.nn.LeakyReLU(VALUE))",
    "hook": "f = torch.nn.ReLU()\nf.register_forward_hook(lambda m, x, y: y * VALUE)",
    "environment": "os.environ['GAIN'] = 'VALUE'\nf = lambda x: x * int(os.environ['GAIN'])",
    "file": "np.save('mask.npy', VALUE)\nf = lambda x: x * np.load('mask.npy')",
}


def compute_fingerprint(value):
    return Fingerprinter().compute_fingerprint(value)


def fingerprint_source(source, file_name="cell-1"):
    namespace = {"__name__": "__main__"}
    exec(compile(IMPORTS + source, file_name, "exec"), namespace)
    return compute_fingerprint(namespace["f"])


@pytest.mark.parametrize("name", SOURCES)
def test_a_value_changes_the_fingerprint_and_a_location_does_not(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GAIN", "")
    source = SOURCES[name].replace("VALUE", "2")
    expected = fingerprint_source(source)
    assert fingerprint_source(f"# a comment\nunused = 1\n{source}", "cell-9") == expected
    assert fingerprint_source(SOURCES[name].replace("VALUE", "3")) != expected


@pytest.mark.parametrize("directory", ["project", "site-packages"])
@pytest.mark.parametrize(
    "source",
    [
        "import helpers\nf = lambda x: helpers.scale(x)",
        "from helpers import scale\nf = lambda x: scale(x)",
        "def f(x):\n from helpers import scale\n return scale(x)",
    ],
)
def test_an_imported_helper_is_followed(source, directory, tmp_path, monkeypatch):
    fingerprints = []
    for index, factor in enumerate([2, 2, 3]):
        root = tmp_path / str(index) / directory
        root.mkdir(parents=True)
        (root / "helpers.py").write_text(f"K = {factor}\ndef scale(x): return K * x")
        monkeypatch.syspath_prepend(root)
        fingerprints.append(fingerprint_source(source))
        del sys.modules["helpers"]
    assert fingerprints[0] == fingerprints[1] != fingerprints[2]


@pytest.mark.parametrize("source", ["f = (x for x in [1])", "f = lambda x: eval('x * k')"])
def test_unreadable_state_has_no_fingerprint(source):
    with pytest.raises(FingerprintError):
        fingerprint_source(source)


VALUES = st.recursive(
    st.none() | st.integers(0, 2) | st.text("a1", max_size=2),
    lambda members: st.lists(members, max_size=2) | st.dictionaries(st.text("a"), members),
    max_leaves=4,
)


@given(VALUES, VALUES)
def test_plain_values_have_equal_fingerprints_only_if_equal(first, second):
    assert compute_fingerprint(first) == compute_fingerprint(copy.deepcopy(first))
    assert first == second or compute_fingerprint(first) != compute_fingerprint(second)


def test_a_classifier_keeps_its_fingerprint_when_used_or_loaded_again():
    def load_classifier(resample):
        steps = [transforms.Lambda(lambda image: image.resize((8, 8), resample))]
        transform = transforms.Compose([*steps, transforms.ToTensor()])
        return gdalab.load_classifier(tiny_network(), list("abcd"), transform=transform)

    classifier = load_classifier(Image.BILINEAR)
    expected = compute_fingerprint(classifier)
    gdalab.grad_cam(classifier, random_images(2))
    assert compute_fingerprint(classifier) == expected
    assert compute_fingerprint(load_classifier(Image.BILINEAR)) == expected
    assert compute_fingerprint(load_classifier(Image.HAMMING)) != expected


def test_clip_embeddings_count_if_edited_but_not_if_rounded_differently(clip):
    expected = compute_fingerprint(clip)
    other = clip.with_head(copy.deepcopy(clip.head))
    other.head.embeddings += 1e-6
    other.head.prompt_embeddings += 1e-6
    assert compute_fingerprint(other) == expected
    other.head.embeddings = torch.roll(other.head.embeddings, 1, 0)
    assert compute_fingerprint(other) != expected


NOTEBOOK = '''
import sys
from IPython.core.interactiveshell import InteractiveShell
shell = InteractiveShell.instance()
cells = ["pass"] * int(sys.argv[1]) + ["import torch, gdalab", """
KINDS = {"fog", "snow", "rain", "frost"}
class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(3, 2)
    def forward(self, x):
        return self.layer(x.mean((2, 3)))
class Mirror(gdalab.Method):
    def adapt(self, x):
        return gdalab.Output(self.classifier(x.flip(1)), x)
def dim(x, severity):
    return x / len(KINDS)
""", """
torch.manual_seed(0)
data = (torch.rand(8, 3, 8, 8), torch.arange(8) % 2)
rows = gdalab.evaluate(data, Network(), {"mirror": Mirror}, {"dim": dim}, out="run", progress=False)
print(rows["seconds"].tolist())
"""]
for cell in cells:
    shell.run_cell(cell, store_history=True).raise_error()
'''


def test_an_unchanged_notebook_resumes_in_a_new_kernel(tmp_path):
    outputs = []
    for number in ("1", "5"):
        root = str(Path(gdalab.__file__).parent.parent)
        variables = {"PYTHONHASHSEED": number, "IPYTHONDIR": str(tmp_path), "PYTHONPATH": root}
        command = [sys.executable, "-c", NOTEBOOK, number]
        outputs.append(subprocess.check_output(command, cwd=tmp_path, env=os.environ | variables))
    assert outputs[0].startswith(b"[") and outputs[0] == outputs[1]  # the stored times
