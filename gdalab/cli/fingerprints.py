"""Digests of what determines the results of `adapt` and `restore`, so that resuming is exact."""

import uuid
from argparse import Namespace
from collections.abc import Sequence
from contextlib import suppress

import gdalab
from gdalab.base import Method
from gdalab.cli.files import hash_if_readable
from gdalab.evaluation.fingerprints import Fingerprinter, FingerprintError
from gdalab.models.classifier import Classifier
from gdalab.models.prior import Prior


def compute_adapt_fingerprints(
    options: Namespace, classifier: Classifier, method: Method, files: Sequence[str]
) -> dict[str, str | None]:
    """Fingerprint everything that a row of `adapt --csv` depends on, apart from its own image.

    Args:
        options: The parsed options.
        classifier: The unadapted classifier.
        method: The method, before it has seen an image.
        files: The input files.

    Returns:
        A digest for each component, by its name in messages. None if its state can't be read.
    """
    output_options = (options.out.as_posix(), options.save_images, options.save_figures)
    is_per_image = method.get_scope() == "image"
    components = {
        "gdalab version": gdalab.__version__,
        "classifier": classifier,
        "method": (options.method, method.describe(), method),
        "options": (options.size, *output_options),
        "input files": None if is_per_image else [(file, hash_if_readable(file)) for file in files],
    }
    fingerprinter = Fingerprinter()
    fingerprints: dict[str, str | None] = dict.fromkeys(components)
    for name, value in components.items():
        with suppress(FingerprintError):
            fingerprints[name] = fingerprinter.compute_fingerprint(value)
    return fingerprints


def compute_restore_fingerprint(prior: Prior) -> str:
    """Fingerprint `prior`. If its state can't be read, the result matches no stored one."""
    try:
        return Fingerprinter().compute_fingerprint((gdalab.__version__, prior))
    except FingerprintError:
        return uuid.uuid4().hex
