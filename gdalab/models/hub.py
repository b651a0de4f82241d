"""Load models from the Hugging Face hub, with a one-line error when that fails."""

import errno
import json
import logging
import pickle
import re
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

import torch
from huggingface_hub import constants
from huggingface_hub.errors import LocalEntryNotFoundError
from safetensors import SafetensorError
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from gdalab.utils.errors import DownloadError, GdalabError, get_first_line, list_causes

MAX_RETRY_WAIT_SECONDS = 5  # in total, for one model
RETRY_MESSAGE = re.compile(r"(?:Retrying in|Waiting) ([\d.]+)s")
STORAGE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)
CORRUPT_FILE_ERRORS = (SafetensorError, pickle.UnpicklingError, json.JSONDecodeError, EOFError)
RANDOM_INITIALIZERS = (
    nn.init.kaiming_normal_,
    nn.init.kaiming_uniform_,
    nn.init.normal_,
    nn.init.uniform_,
    Tensor.normal_,
    Tensor.uniform_,
)


@contextmanager
def wrap_load_errors(name: str, remedy: str) -> Iterator[None]:
    """Convert a failure to load a model to DownloadError, and preserve the global random state.

    Args:
        name: The model's name in the error message.
        remedy: An alternative to downloading, which completes the message after "or".
    """
    retry_limiter = _RetryLimiter()
    try:
        with (
            retry_limiter.install(),
            torch.random.fork_rng(devices=[]),
            torch.inference_mode(False),
            warnings.catch_warnings(),
        ):
            warnings.filterwarnings("ignore", module="huggingface_hub")
            yield
    except Exception as error:  # the HTTP client, safetensors and pickle share no base class
        if isinstance(error, GdalabError) and retry_limiter.error is None:
            raise
        explanation = _explain_failure(retry_limiter.error or error, remedy)
        raise DownloadError(f"Can't load {name} {explanation}") from error


def _explain_failure(error: BaseException, remedy: str) -> str:
    """Return the cause of `error` in parentheses, followed by the remedy that fits it."""
    causes = list_causes(error)
    reason = get_first_line(error)
    cache = constants.HF_HUB_CACHE
    for cause in causes:
        if isinstance(cause, OSError) and cause.errno in STORAGE_ERRNOS:
            return f"({cause.strerror}). Free space in {cache}, or set HF_HOME to another disk."
        if isinstance(cause, CORRUPT_FILE_ERRORS) or "PytorchStreamReader" in str(cause):
            return (
                f"(a file is corrupt: {get_first_line(cause)}). If it was downloaded, delete the "
                f"model's directory in {cache} and retry."
            )
        if status := getattr(getattr(cause, "response", None), "status_code", None):
            reason = f"HTTP {status}"
        elif isinstance(cause, ImportError):  # such as socksio, for a SOCKS proxy
            return f"({get_first_line(cause)})."
    return (
        f"({reason}). Its first use needs huggingface.co. Retry later, copy the Hugging Face cache "
        f"(HF_HOME) from another machine, or {remedy}."
    )


class _RetryLimiter(logging.Filter):
    """Ends huggingface_hub's retries, which can last minutes and have no setting.

    The library logs each failed request, and then how long it will sleep. This filter hides both
    messages. Once the total wait is too long, it raises what the library's last attempt would.
    """

    def __init__(self) -> None:
        super().__init__()
        self.last_failure = ""
        self.wait_seconds = 0.0
        self.error: Exception | None = None

    def filter(self, record: logging.LogRecord) -> bool:
        retry = RETRY_MESSAGE.search(record.getMessage())
        if retry is None:
            self.last_failure = record.getMessage().partition(" thrown while")[0]
            return False
        self.wait_seconds += float(retry[1])
        if self.wait_seconds > MAX_RETRY_WAIT_SECONDS or "timed out" in self.last_failure:
            self.error = LocalEntryNotFoundError(self.last_failure)
            raise self.error
        return False

    @contextmanager
    def install(self) -> Iterator[None]:
        library_logger = logging.getLogger("huggingface_hub")
        http_logger = logging.getLogger("huggingface_hub.utils._http")
        library_level, http_level = library_logger.level, http_logger.level
        library_logger.setLevel(logging.ERROR)
        http_logger.setLevel(logging.WARNING)
        http_logger.addFilter(self)
        try:
            yield
        finally:
            http_logger.removeFilter(self)
            http_logger.setLevel(http_level)
            library_logger.setLevel(library_level)


def import_transformers(name: str) -> Any:
    """Import the optional package transformers, which the model `name` requires."""
    try:
        import transformers
    except ImportError:
        raise GdalabError(f"{name} needs transformers. Run: pip install transformers") from None
    return transformers


def load_transformers_model(repository: str, pretrained: bool) -> nn.Module:
    """Load an image classifier from a repository or a directory, without running its code."""
    transformers = import_transformers(repository)
    model_class = transformers.AutoModelForImageClassification
    with wrap_load_errors(repository, "name a directory: hf:DIRECTORY"):
        config = transformers.AutoConfig.from_pretrained(repository, trust_remote_code=False)
        if type(config) not in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
            raise GdalabError(f"{repository} is not an image classifier.")
        if not pretrained:
            return model_class.from_config(config)
        model, loading_info = model_class.from_pretrained(repository, output_loading_info=True)
    if loading_info["missing_keys"]:
        raise GdalabError(f"{repository} has no trained classification head.")
    return model


def load_image_processor(repository: str) -> Any:
    """Load the image processor that was saved with the transformers model in `repository`."""
    processor_class = import_transformers(repository).AutoImageProcessor
    with wrap_load_errors(f"the image processor of {repository}", "pass it as transform="):
        if repository:
            with suppress(OSError, ValueError):
                return processor_class.from_pretrained(repository, trust_remote_code=False)
        raise GdalabError("No image processor was found for this model. Pass it as transform=.")


def skip_weight_init(enabled: bool) -> AbstractContextManager[Any]:
    """Return a context that skips random initialization, which is slower than loading weights.

    Args:
        enabled: Whether to skip it. Pass True only if a checkpoint overwrites every parameter.
    """
    return _SkipInitMode() if enabled else nullcontext()


class _SkipInitMode(TorchFunctionMode):
    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function in RANDOM_INITIALIZERS:
            weight = args[0] if args else kwargs["tensor"]
            if isinstance(weight, nn.Parameter):
                return weight
        return function(*args, **kwargs)
