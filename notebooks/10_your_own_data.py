# %% [markdown]
# # Your own model and data: is adaptation worth it here?
#
# No benchmark can tell you what works on your images. In this lesson you will:
#
# - wrap a model of your own,
# - compare four methods on a labelled folder, and
# - write a report that you can send to someone.
#
# *The lesson takes about 20 minutes, and its cells run in under a minute on two CPU cores.*
#
# ## Your model
#
# `load_classifier` takes any `nn.Module`. It works on a copy, so yours stays untouched. If you resize or normalise images before your model sees them, pass that as `transform=`. Models from timm and torchvision get their library's preprocessing by themselves.
#
# Until you put in your own, our digit reader stands in. Its users have bought a scanner that washes out the contrast and adds grain.

# %%
# Set-up: installs gdalab where it is missing, as in Colab.
import glob, importlib.util, subprocess, sys

REPOSITORY = ""  # gdalab's git URL. Or leave it empty, and upload gdalab's wheel.
if not importlib.util.find_spec("gdalab"):
    sources = [f"git+{REPOSITORY}"] if REPOSITORY else glob.glob("gdalab-*.whl")
    assert sources, "Set REPOSITORY, or upload the wheel that `pip wheel --no-deps .` builds."
    pip = [sys.executable, "-m", "pip"]
    with open("gdalab-keep.txt", "wb") as pins:  # replacing a loaded package would need a restart
        pins.write(subprocess.check_output([*pip, "list", "--format=freeze"]))
    subprocess.run([*pip, "install", "-q", "-c", pins.name, max(sources)], check=True)

# %%
import tempfile
from pathlib import Path

import gdalab
from gdalab import plot
from gdalab.course import LiveFigure, check, digit_task, menu, slider

module, _, (digits, labels) = digit_task()  # put your own module here
classifier = gdalab.load_classifier(module, classes=[f"digit {n}" for n in range(10)])


def simulate_scanner(x, severity):
    return gdalab.corrupt(gdalab.corrupt(x, "contrast", severity), "gaussian_noise", severity)


def plot_scans(severity):
    x = simulate_scanner(digits, severity)
    predictions = classifier(x).argmax(1).cpu()
    titles = [f"{labels[i]}, read as {predictions[i]}" for i in range(8)]
    figure = plot.image_grid(x[:8], titles, inches=1.2)
    figure.suptitle(f"{(predictions == labels).float().mean():.0%} of {len(x)} right")
    return figure


LiveFigure(plot_scans, severity=slider("severity", 3, 1, 5))

# %% [markdown]
# You can still read these digits, but the network gets more than one in ten wrong. On clean digits it hardly ever errs.
#
# ## Your folder
#
# Put each class in a folder of its own: `FOLDER/<class>/<image>`. The folders' names must be the classifier's class names. The labels only score the results, and no method sees them. Set `data_directory` to yours. Until then, we save the scanned digits as one.

# %%
data_directory = None
output_directory = Path(tempfile.mkdtemp(prefix="gdalab-"))  # for the run's files and the report

if data_directory is None:
    data_directory = output_directory / "scans"
    for index, image in enumerate(simulate_scanner(digits, 3)):
        path = data_directory / classifier.classes[labels[index]] / f"{index}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        gdalab.to_pil(image).save(path)

# %% [markdown]
# ## Choose the candidates
#
# | Method | What it does | What it needs |
# |---|---|---|
# | `classical` | Stretches the contrast and applies a median filter. It is the control. | nothing |
# | `bn` | Uses each batch's own BatchNorm statistics. | BatchNorm that trained with the head, and batches of 16 or more images of mixed classes |
# | `tent` | Also trains the normalisation layers, batch after batch. | normalisation layers, and such batches |
# | `auto` | Repairs images that look damaged, and averages the predictions. | a pretrained backbone, BatchNorm, or 20 clean images as `clean=` |
#
# `evaluate` adds `source`, the plain classifier, and shuffles the folder so that each batch has a mix of classes. It saves its work in `out`, and the same call resumes it.

# %%
methods = ["classical", "bn", "tent", "auto:diffusion=False"]
rows = gdalab.evaluate(
    data_directory, classifier, methods, batch_size=50, out=output_directory / "run"
)
plot.gains(rows)

# %% [markdown]
# A dot is the accuracy gained over the plain classifier, and its line is a 95% interval. Here `bn` wins back most of the loss, and `tent` adds little to it. Neither `classical` nor `auto` helps: `auto` leaves nearly every scan alone, and the report below says why. A method that leads on a benchmark need not lead on your data.
#
# We switched off `auto`'s diffusion, since its priors know only photographs. To use it, pass the prior from [lesson 9](09_your_own_prior.ipynb): `"auto:prior=my-prior/"`.
#
# Adopt a method if its interval lies above 0, it beats `classical`, and you can afford its time. If the interval includes 0, you need more images or no adaptation.

# %%
summary = gdalab.summarize(rows).set_index("method")
summary[["n", "accuracy", "gain_low", "gain_high"]].round(1)

# %% [markdown]
# ## Look at what changed
#
# A gain is what a method fixed minus what it broke. Look at both before you trust it.

# %%
LiveFigure(lambda method: plot.changes(rows, method), method=menu("method", methods, "bn"))

# %% [markdown]
# ## The report
#
# One call writes a web page with a verdict for each method, the figures, and every setting. It needs no other file. It shows none of your images, unless you pass `examples=True` to `evaluate`.

# %%
report = gdalab.report(output_directory / "run", "gdalab-report.html")
print(f"Open {report.name} from the file browser.")

# %% [markdown]
# The command line does the same, from a checkpoint. `docs/your-model.md` explains it.
#
# ```bash
# gdalab evaluate --data scans/ --classifier net.py:build --weights net.pt --methods bn,tent --out run
# gdalab report run
# ```
#
# ## Exercise: what did it break?
#
# `correct` has a row for each image and a column for each method. Count the images that `source` got right and `classical` got wrong.

# %%
correct = rows.assign(correct=rows["prediction"] == rows["label"]).pivot(
    index="image", columns="method", values="correct"
)
broken = None

# %%
check(broken, summary.loc["classical", "broken"])

# %% [markdown]
# <details><summary>Solution</summary>
#
# ```python
# broken = (correct["source"] & ~correct["classical"]).sum()
# ```
#
# </details>

# %% [markdown]
# ## No model of your own?
#
# CLIP takes any class names, with no training:
#
# ```py
# clip = gdalab.load_classifier("clip-b32", ["cup of coffee", "bowl of soup"])
# output = gdalab.method("auto", clip)(gdalab.load_image("my photo.jpg"))
# rows = gdalab.evaluate("my folder/", "clip-b32", ["panda", "auto"])
# ```
#
# That is the course. To add a method, a loss or a prior, see `docs/contributing.md`.
