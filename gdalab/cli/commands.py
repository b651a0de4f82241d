"""The commands.

Each `run_` function takes the parsed options and returns an exit status, or None for 0. Its
docstring is the command's description in `--help`.
"""

import gc
import hashlib
import importlib.util
import json
import os
import shutil
import subprocess
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import gdalab
from gdalab.utils.errors import GdalabError
from gdalab.utils.io import atomic_write, find_unused_stem, make_writable_directory

# Lists the digest of every notebook version that was copied into its directory, one per line.
NOTEBOOK_MANIFEST = ".gdalab-copies"


def run_demo(options: Namespace) -> None:
    """Corrupt a photograph, adapt it with GDA and save a figure."""
    output_directory = make_writable_directory(options.out)
    with _pause_garbage_collection():
        from gdalab.cli import adapt

    adapt.adapt_sample(output_directory)


def run_adapt(options: Namespace) -> int:
    """Adapt and classify your own images."""
    csv_path = options.csv.expanduser() if options.csv else None
    if csv_path:
        make_writable_directory(csv_path.parent)
    output_directory = make_writable_directory(options.out) if options.save_images else None

    with ExitStack() as stack:
        with _pause_garbage_collection():
            from gdalab.cli import adapt, fingerprints, results, user_code

            files = adapt.list_files_to_adapt(options.files, options.out)
            table = stack.enter_context(results.open_result_table(csv_path)) if csv_path else None
            for file in options.imports:
                user_code.import_file(file)
            model, model_kwargs = user_code.resolve_classifier_options(options)
            classifier = gdalab.load_classifier(model, **model_kwargs)
            size = user_code.get_image_size(options)
            if size is None:  # the images are resized and cropped when they are read
                preprocess = classifier.encoder.preprocess.for_fitted_images()
                classifier = classifier.with_preprocess(preprocess)
            method = gdalab.method(options.method, classifier, seed=options.seed)

        if table:
            digests = fingerprints.compute_adapt_fingerprints(options, classifier, method, files)
            table.start(digests, files)
        completed_files = table.results if table else ()
        new_results = adapt.adapt_files(
            files, classifier, method, size, output_directory, options.save_figures, completed_files
        )
        error_count = results.write_results(new_results, len(files), table, options.json)
    return 1 if error_count else 0


def run_restore(options: Namespace) -> int:
    """Restore degraded images at full resolution. Repeat the command to resume."""
    from gdalab.cli import fingerprints, restore

    output_directory = make_writable_directory(options.out)
    files = restore.list_files_to_restore(options.files, output_directory)
    prior = gdalab.load_prior(options.prior, device=options.device, precision=options.precision)
    counts = restore.restore_files(
        files,
        output_directory,
        partial(gdalab.restore_images, prior=prior),
        fingerprints.compute_restore_fingerprint(prior),
    )
    summary = ", ".join(f"{count} {status}" for status, count in counts.items())
    print(f"Images in {output_directory}: {summary}")
    return 1 if counts["failed"] else 0


def run_evaluate(options: Namespace) -> int:
    """Compare methods on a data set. Repeat the command to resume."""
    from gdalab.cli import user_code
    from gdalab.evaluation.labels import load_classifier_for_dataset

    output_directory = make_writable_directory(options.out)
    modules = [user_code.import_file(file) for file in options.imports]
    corruptions = [user_code.resolve_shift(name, modules) for name in options.corruptions]
    size = user_code.get_image_size(options)
    dataset = gdalab.load_dataset(options.data, size=size, download=options.download)
    model, model_kwargs = user_code.resolve_classifier_options(options)
    if model_kwargs:
        model = load_classifier_for_dataset(dataset, model, **model_kwargs)

    predictions = gdalab.evaluate(
        dataset,
        model,
        options.methods,
        corruptions,
        out=output_directory,
        severity=options.severity,
        limit=options.limit,
        batch_size=options.batch_size,
        seed=options.seed,
        order=options.order,
        class_map=options.class_map,
        jpeg=options.jpeg,
        protocol=options.protocol,
        examples=options.examples,
    )
    if int(os.environ.get("RANK", 0)) > 0:  # under torchrun, only rank 0 prints
        return 0

    summary = gdalab.summarize(predictions).dropna(axis=1, how="all")
    notes = summary["note"].dropna().unique() if "note" in summary else []
    summary = summary.drop(columns=["images", "fixed", "broken", "note"], errors="ignore")
    summary = summary.round({"seconds_per_image": 3, "entropy": 2, "prediction_bias": 2})
    print(summary.to_string(index=False, float_format="{:.3g}".format))
    for note in filter(None, notes):
        print(note)
    origin = predictions.attrs["origin"]
    print(f"Images: {origin}. Gains are points over source, with paired 95% intervals.")
    print(f"Saved predictions.csv, summary.csv and run.json in {output_directory}")
    return 1 if predictions.attrs["unreadable"] else 0


def run_report(options: Namespace) -> None:
    """Write a run's summary and figures as one HTML file."""
    print(f"Saved {gdalab.report(options.run_directory, options.out)}")


def run_train_prior(options: Namespace) -> None:
    """Train a diffusion prior on clean images. Repeat the command to resume."""
    gdalab.train_prior(
        options.data,
        options.out,
        steps=options.steps,
        seed=options.seed,
        size=options.size,
        augment=options.augment,
        init=options.init,
        perceptual_weight=options.perceptual_weight,
        degrade=options.degrade,
        batch_size=options.batch_size,
        crop_size=options.crop_size,
        preview=options.preview,
    )
    print(f"Saved the prior in {options.out}")
    if options.preview:
        print(f"See how it denoises in {options.out / 'preview.png'}")


def run_bench(options: Namespace) -> None:
    """Time the methods on this machine."""
    from gdalab.cli import bench

    bench.time_methods(options.methods, pretrained=not options.random_weights)


def run_lab(options: Namespace) -> int:
    """Open the course in JupyterLab."""
    if importlib.util.find_spec("jupyterlab") is None:
        raise GdalabError("JupyterLab isn't installed. Run: pip install jupyterlab")
    directory = make_writable_directory(options.dir)
    _update_notebook_copies(directory)
    command = [sys.executable, "-m", "jupyterlab", *options.jupyter_options]
    return subprocess.call(command, cwd=directory)


def _update_notebook_copies(directory: Path) -> None:
    """Copy new notebooks and update unedited copies. An edited copy is never overwritten."""
    manifest = directory / NOTEBOOK_MANIFEST
    copied_digests = set(manifest.read_text().split()) if manifest.exists() else set()
    for notebook in _list_course_notebooks():
        copy = directory / notebook.name
        digest = _hash_notebook(notebook)
        is_new_version = digest not in copied_digests
        if not copy.exists():
            _copy_file(notebook, copy)
        elif _hash_notebook(copy) != digest:
            if _hash_notebook(copy) in copied_digests:
                _copy_file(notebook, copy)
                print(f"Updated {copy}.", flush=True)
            elif is_new_version:
                versioned_stem = f"{notebook.stem}-{gdalab.__version__}"
                name = find_unused_stem(directory, versioned_stem, ".ipynb") + ".ipynb"
                _copy_file(notebook, directory / name)
                print(f"{copy} has local changes, so its new version is {name}.", flush=True)
        if is_new_version:
            with manifest.open("a") as file:
                print(digest, file=file)


def _list_course_notebooks() -> list[Path]:
    """A wheel has the notebooks inside the package directory, and a checkout next to it."""
    package = Path(gdalab.__file__).parent
    return sorted([*package.glob("notebooks/*.ipynb"), *package.parent.glob("notebooks/*.ipynb")])


def _hash_notebook(path: Path) -> str:
    """Hash only the cell sources, so that running a notebook doesn't count as editing it."""
    try:
        cells = json.loads(path.read_bytes())["cells"]
        sources = ["".join(cell["source"]) for cell in cells]
    except (ValueError, LookupError, TypeError):
        return "unreadable"
    return hashlib.sha256(json.dumps(sources).encode()).hexdigest()[:12]


def _copy_file(source: Path, destination: Path) -> None:
    with atomic_write(destination) as temporary_path:
        shutil.copyfile(source, temporary_path)


@contextmanager
def _pause_garbage_collection() -> Iterator[None]:
    """Speed up imports and model loading, whose many objects stay alive until exit."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
