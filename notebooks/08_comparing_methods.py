# %% [markdown]
# # Comparing methods: what works, and how sure are we?
#
# A table of accuracies always has a winner, even when the methods are equally good. In this lesson you will:
#
# - learn how many images a comparison needs,
# - test GDA against its rivals and against a control, and
# - choose a method.
#
# *The lesson takes about 30 minutes, and its cells run in under a minute on two CPU cores.*
#
# A method's **gain** is its accuracy minus the plain classifier's, in percentage points. Both see the same images, so the comparison is **paired**: only the images that the method fixed or broke count. A **95% interval** holds the gains that the data can't rule out. If it includes 0, the method may do nothing.
#
# We replay ResNet-50 on 750 ImageNet photographs at severity 3. To compute a smaller run yourself, set `LIVE = True`. That downloads Imagenette (340 MB) and takes about a quarter of an hour.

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
import gdalab
from gdalab import plot
from gdalab.course import LiveFigure, check, replay, slider

LIVE = False
methods = ["source", "diffpure:steps=5", "dda:steps=5", "unguided", "gda"]

if LIVE:
    rows = gdalab.evaluate("imagenette", "resnet50", methods, "mixed", 3, limit=150)
else:
    rows = replay("gda-resnet50")
    rows = rows[rows["method"].isin(methods) & (rows["severity"] == 3)]
images = rows["image"].drop_duplicates()


def sample_rows(count, draw):
    return rows[rows["image"].isin(images.sample(count, random_state=draw))]


def plot_sample_gains(count, draw):
    figure = plot.gains(sample_rows(count, draw))
    figure.axes[0].set_xlim(-60, 40)
    return figure


LiveFigure(
    plot_sample_gains,
    count=slider("images", 30, 30, len(images), 30),
    draw=slider("draw", 0, 0, 20),
)

# %% [markdown]
# These are the methods of [lesson 5](05_entropy.ipynb), on only 30 images. This lesson's runs were recorded with the prior and the GDA of gdalab 0.9.0. Move **draw** to pick 30 others, and the winner changes. Then raise **images**. Four times as many images halve the intervals.
#
# ## Does guidance help?
#
# To find out what a part does, compare with a **control** that lacks only that part. `unguided` takes GDA's steps with the same noise and the same filter, but no guidance. So we use it as the baseline.

# %%
pair = rows[rows["method"].isin(["unguided", "gda"])]
plot.gains(pair, baseline="unguided")

# %% [markdown]
# Guidance is ahead by a point or two, but the interval includes 0. Even 750 images can't show that it helps. Most of GDA's gain needs no guidance at all. `docs/results.md` pools four such runs, and the interval still reaches 0.
#
# ## Where does the gain come from? (the paper's Fig. 3)

# %%
plot.gains(rows[rows["method"].isin(["source", "dda:steps=5", "gda"])], by="shift")

# %% [markdown]
# GDA's largest gains are on shot noise and impulse noise, and the three noises give more than half of its whole gain. Most other intervals include 0, with only 50 images for each corruption. The paper reports gains on all 15.
#
# A classifier that already withstands noise has little to gain. With ConvNeXt-T and Swin-T, two newer networks, that `gda` lost about three points. `docs/results.md` has the figures for the current one, which also averages with the input's prediction.
#
# DDA loses accuracy here, and DiffPure loses far more. Both add heavy noise and rely on the prior to redraw the detail. Ours is too small for that, so this says little about them with the paper's prior.
#
# ## More views, or more steps? (Table 3 and Fig. 5)

# %%
settings = replay("gda-settings")
varied = settings[settings["method"].str.contains("^source$|^gda$|views|steps")]
plot.gains(varied)

# %% [markdown]
# Here `gda` has four views and two steps. On these 300 images, neither setting moves the gain by as much as a point. The paper finds that more views help, with its larger prior.
#
# Picking the best row of such a chart and reporting it would be **tuning on the test set**: the best of many noisy numbers is too high. gdalab's defaults were chosen on other images.
#
# ## `auto`: restore, then average
#
# Diffusion repairs noise well, and little else. gdalab's own method, `auto`, therefore uses a network that also learned to undo blur, haze and compression. It works in three stages:
#
# 1. It asks whether the image differs from clean ones. If not, it leaves the image alone.
# 2. It restores the image with one pass of that network.
# 3. It classifies the input and the restored image, and averages the two predictions.

# %%
classifier = gdalab.load_classifier("resnet50")
x = gdalab.corrupt(gdalab.load_sample("espresso"), "pixelate", 5)
output = gdalab.method("auto", classifier)(x)
plot.adaptation_figure(classifier, {"input": x, **output.stages}, None)

# %% [markdown]
# The network isn't told what the damage is. But it trained on degradations like ImageNet-C's, which GDA's prior never saw, so the two methods' gains on that benchmark aren't comparable.
#
# ## Cost against accuracy (Table 4)
#
# This run has 300 images, timed on one CPU core with gdalab 0.9.0, whose `auto` used hand-written repairs. `classical` is a second control, with no network of its own. It only stretches the contrast and applies a median filter. `bn` is the BatchNorm adaptation of lesson 2, and `panda` is from lesson 7.

# %%
summary = gdalab.summarize(replay("imagenet-costs"))
plot.cost_chart(summary[summary["method"] != "source"])


# %% [markdown]
# Up and to the left is better. `auto` gains the most, in less time than `gda`. Plain `classical` gains about as much as `gda`, in a quarter of the time. Always ask how a method compares with something simple.
#
# ## Exercise: a paired interval
#
# `change` holds a number for each image: 1 if GDA fixed it, −1 if GDA broke it, and 0 otherwise. Its mean is the gain. The interval reaches 1.96 standard errors to each side, where the standard error is the standard deviation divided by $\sqrt n$. Return that reach, in percentage points.


# %%
def compute_margin(change):
    return None


# %%
correct = rows.assign(correct=rows["prediction"] == rows["label"]).pivot_table(
    "correct", "image", "method"
)
change = correct["gda"] - correct["source"]
interval = gdalab.summarize(rows).set_index("method").loc["gda"]

# %%
check(compute_margin(change), (interval["gain_high"] - interval["gain_low"]) / 2, tolerance=0.2)

# %% [markdown]
# <details><summary>Solution</summary>
#
# ```python
# def compute_margin(change):
#     return 100 * 1.96 * change.std() / len(change) ** 0.5
# ```
#
# </details>

# %% [markdown]
# gdalab uses a more careful formula, which also holds for small samples. On this many images the two agree.
#
# ## Which method should I use?
#
# | Your situation | Start with |
# |---|---|
# | Photographs with unknown damage, one at a time or in batches | `auto` |
# | CLIP, and batches of mixed classes under one shift | `tent+panda`, or `panda` if you can't train |
# | A network whose BatchNorm layers trained with its head, and such batches of 16 or more | `bn`, then `tent` |
# | A new head on a frozen backbone | `auto` |
# | Noise in images that aren't photographs | `unguided`, with [a prior of your own](09_your_own_prior.ipynb) |
# | Studying guidance | `gda`, always beside `unguided` |
#
# Methods that train, such as Tent, can collapse on a long stream ([lesson 7](07_panda.ipynb)). Whichever you choose, measure it on a few hundred labelled images of your own. [Lesson 10](10_your_own_data.ipynb) shows how.
#
# Our figures use a small prior and regenerated corruptions, so they aren't the papers' numbers. `docs/results.md` sets them side by side.
#
# **Next:** [train a prior of your own](09_your_own_prior.ipynb).
