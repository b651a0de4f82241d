"""`Classifier`: an encoder and a head, the two parts that adaptation methods work on."""

import copy
import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gdalab.data.classes import get_imagenet_index, normalize_name
from gdalab.data.images import check_batch
from gdalab.models.clip import TextTower, ZeroShotHead
from gdalab.models.preprocess import Preprocess
from gdalab.utils.device import MAX_GRADIENT_BATCH_SIZE, Runtime, is_out_of_memory
from gdalab.utils.errors import GdalabError, get_first_line
from gdalab.utils.modules import copy_module, set_eval_mode

# Class names, or a mapping from each name to the indices of the model's outputs that it groups.
Classes = Sequence[str] | Mapping[str, Sequence[int]]


class LayerNames(WeakKeyDictionary[nn.Module, str]):
    """The path of each layer of a user's original module. A pickle omits those layers."""

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return LayerNames, ()

    def __deepcopy__(self, memo: Any) -> "LayerNames":
        return self


class Encoder(nn.Module):
    """Maps images [B,3,H,W] in [0,1] to fp32 features [B,D].

    Args:
        network: Maps preprocessed images to features. It is frozen in place.
        preprocess: The resizing, cropping and normalization that `network` expects.
        runtime: The device and the precision.
        unit_length: Whether to L2-normalize the features, as CLIP does.
        channels_last: Whether to use the channels-last memory format.

    Attributes:
        chunk_size: The maximum number of images per call of `network`. None passes the whole batch,
            as batch statistics require.
        is_photographic: Whether the network is known to be trained on natural photographs.
        is_normalization_assumed: Whether the user specified no normalization for their module.
            A data set's own normalization then takes precedence.
        layer_names: The path of each layer of the user's original module.
    """

    def __init__(
        self,
        network: nn.Module,
        preprocess: Preprocess,
        runtime: Runtime,
        *,
        unit_length: bool = False,
        channels_last: bool = True,
    ) -> None:
        super().__init__()
        self.network = runtime.freeze(network, channels_last)
        self.preprocess = preprocess
        self.runtime = runtime
        self.unit_length = unit_length
        self.channels_last = channels_last
        self.chunk_size: int | None = runtime.get_chunk_size(20)
        self.is_photographic = False
        self.is_normalization_assumed = False
        self.layer_names = LayerNames()

    def forward(self, x: Tensor) -> Tensor:
        features = self.encode_unnormalized(x)
        return F.normalize(features, dim=-1) if self.unit_length else features

    def encode_unnormalized(self, x: Tensor) -> Tensor:
        """Return the features of `x` before any L2 normalization."""
        if torch.compiler.is_exporting():  # chunking would fix the batch size
            return self._encode_chunk(x.to(self.runtime.device), recompute=False)
        recompute = len(x) > self.runtime.get_chunk_size(MAX_GRADIENT_BATCH_SIZE)
        chunks = x.to(self.runtime.device).split(self.chunk_size or len(x))
        return torch.cat([self._encode_chunk(chunk, recompute) for chunk in chunks])

    def with_preprocess(self, preprocess: Preprocess) -> "Encoder":
        """Return an encoder that shares this network and uses `preprocess`."""
        encoder = copy.copy(self)
        encoder.preprocess = preprocess
        return encoder

    def for_fitted_images(self) -> "Encoder":
        """Return the encoder for images that `preprocess.fit` has already resized and cropped."""
        return self.with_preprocess(self.preprocess.for_fitted_images())

    def with_scale(self, scale: float) -> "Encoder | None":
        """Return an encoder whose input size is `scale` times this one's, or None if it fails."""
        size = self.preprocess.size
        if size is None:
            return None
        encoder = self.with_preprocess(self.preprocess.with_size(round(scale * size)))
        zeros = torch.zeros(1, 3, size, size)
        try:
            return encoder if encoder(zeros).shape == self(zeros).shape else None
        except (RuntimeError, AssertionError, ValueError) as error:
            if is_out_of_memory(error):
                raise
            return None

    def _encode_chunk(self, x: Tensor, recompute: bool) -> Tensor:
        inputs = self.preprocess(x)
        if self.channels_last and inputs.ndim == 4:
            inputs = inputs.contiguous(memory_format=torch.channels_last)
        else:
            inputs = inputs.contiguous()
        try:
            return self.runtime.run(self.network, inputs, recompute=recompute)
        except (RuntimeError, AssertionError) as error:
            if self.preprocess.size is not None or is_out_of_memory(error):
                raise
            raise GdalabError(
                f"The module fails on images of {x.shape[2]}×{x.shape[3]} px "
                f"({get_first_line(error)}). Pass size= or transform= to load_classifier."
            ) from error

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Encoder":
        """`.to()`, `.cuda()` and `.cpu()` call this. It keeps `runtime` on the weights' device."""
        converted = fn(torch.empty(0, device=self.runtime.device))
        if converted.dtype != torch.float32:
            raise GdalabError(
                f"Can't cast a classifier to {converted.dtype}. Pass precision= to load_classifier."
            )
        self.runtime = replace(self.runtime, device=converted.device)
        return super()._apply(fn, recurse)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """`torch.load` calls this. Its `map_location` may have moved the weights."""
        super().__setstate__(state)
        weight = next(self.parameters(), None)
        if weight is not None:
            self.runtime = replace(self.runtime, device=weight.device)


class Classifier(nn.Module):
    """A frozen module that maps images [B,3,H,W] in [0,1] to logits [B,K].

    Create one with `load_classifier`. Each argument is also an attribute.

    Args:
        name: The model's name in messages and results.
        encoder: Maps images to features.
        head: Maps features to logits.
        classes: The name of each of the K outputs.
        text: The text encoder of a zero-shot model, or None.
        is_imagenet: Whether the outputs are ImageNet's 1,000 classes, in order.
        is_unnamed: Whether `classes` holds only the output indices, because no names are known.
    """

    def __init__(
        self,
        name: str,
        encoder: Encoder,
        head: nn.Module,
        classes: Sequence[str],
        text: TextTower | None = None,
        *,
        is_imagenet: bool = False,
        is_unnamed: bool = False,
    ) -> None:
        super().__init__()
        self.name = name
        self.encoder = encoder
        self.head = head
        self.classes = list(classes)
        self.text = text
        self.is_imagenet = is_imagenet
        self.is_unnamed = is_unnamed
        set_eval_mode(self)

    @property
    def runtime(self) -> Runtime:
        """The device and the precision."""
        return self.encoder.runtime

    def forward(self, x: Tensor) -> Tensor:
        # An exported graph can't branch on pixel values, so it omits the validation.
        return self.compute_logits(x if torch.compiler.is_exporting() else check_batch(x))

    def compute_logits(self, x: Tensor) -> Tensor:
        """Run `forward` without validating `x`, which would synchronize the GPU inside a loop."""
        return self.head(self.encoder(x))

    def with_head(self, head: nn.Module, classes: Sequence[str] | None = None) -> "Classifier":
        """Return a classifier that shares this encoder.

        Args:
            head: Maps the encoder's features to logits.
            classes: The names of the head's outputs. None keeps the current names.
        """
        classifier = Classifier(self.name, self.encoder, head, classes or self.classes, self.text)
        if classes is None:
            classifier.is_imagenet = self.is_imagenet
            classifier.is_unnamed = self.is_unnamed
        return classifier

    def with_preprocess(self, preprocess: Preprocess) -> "Classifier":
        """Return a classifier that shares this network and head, and uses `preprocess`."""
        classifier = self.with_head(self.head)
        classifier.encoder = self.encoder.with_preprocess(preprocess)
        return classifier

    def with_classes(self, classes: Classes | None) -> "Classifier":
        """Return a classifier for other classes that shares this encoder.

        Args:
            classes: Any names for a zero-shot model. For other models, a subset of their class
                names, or a mapping from each new name to a list of output indices. None is
                ImageNet's classes for a zero-shot model, and the current classes for others.
        """
        if classes is None:
            return self if self.text is None else self._with_imagenet_prompts()
        names = check_class_names(classes)
        if self.text is not None:
            return self.with_head(ZeroShotHead(self.text, names), names)
        class_count = len(self.classes)
        if isinstance(classes, Mapping):
            groups = list(classes.values())
        elif self.is_unnamed and len(names) == class_count:
            return self.with_head(self.head, names)
        else:
            groups = [[self.get_class_index(name)] for name in names]
        for name, group in zip(names, groups, strict=True):
            is_list = isinstance(group, Sequence) and len(group) > 0
            if not (is_list and all(index in range(class_count) for index in group)):
                raise GdalabError(
                    f"classes[{name!r}] must be a list of indices below {class_count}, "
                    f"got {group!r}."
                )
        return self.with_head(GroupHead(self.head, groups).to(self.runtime.device), names)

    def with_outputs(self, indices: Sequence[int]) -> "Classifier":
        """Return a classifier for the outputs at `indices` only, such as ImageNet-R's 200."""
        names = [self.classes[index] for index in indices]
        if self.text is not None:
            return self.with_classes(names)
        head = GroupHead(self.head, [[index] for index in indices])
        return self.with_head(head.to(self.runtime.device), names)

    def private_copy(self, trainable: Callable[["Classifier"], Iterable[Tensor]]) -> "Classifier":
        """Copy the classifier, so that a method can adapt it.

        Args:
            trainable: Selects the parameters to train from a classifier.

        Returns:
            A copy that owns its buffers and the selected parameters, which are fp32 and require
            gradients. It shares all other parameters with this classifier.
        """
        trainable_ids = {id(parameter) for parameter in trainable(self)}
        if trainable_ids and self.runtime.precision == "fp16":
            # Weight gradients underflow in fp16, so the whole copy is converted to fp32.
            classifier = copy_module(self).float()
            classifier.encoder.runtime = self.runtime.get_training_runtime()
        else:
            shared = [weight for weight in self.parameters() if id(weight) not in trainable_ids]
            classifier = copy_module(self, shared)
        set_eval_mode(classifier)
        for parameter in trainable(classifier):
            parameter.data = parameter.data.float()
            parameter.requires_grad_(True)
        return classifier

    def compute_fingerprint(self) -> str:
        """Return a hash of the weights and the preprocessing, for caches and resumed runs."""
        digest = hashlib.sha256(repr(self.encoder.preprocess).encode())
        tensors = list(self.encoder.state_dict().values())
        # A zero-shot head is determined by its classes, and its rounding differs between machines.
        if self.text is None:
            tensors += self.head.state_dict().values()
        for tensor in tensors:
            if isinstance(tensor, Tensor) and not tensor.is_quantized:
                values = tensor.to_dense().cpu().contiguous().view(-1)
                digest.update(values.view(torch.uint8).numpy().data)
        return digest.hexdigest()[:16]

    def get_class_index(self, name: str) -> int:
        """Return the index of the class `name`. Raise GdalabError unless exactly one matches."""
        index = get_imagenet_index(name) if self.is_imagenet else None
        if index is None and self.classes.count(name) == 1:
            index = self.classes.index(name)
        if index is None:
            raise GdalabError(
                f"{name!r} doesn't name exactly one class of {self.name}. Use clip-b32, which "
                "accepts any names, or map each name to class indices (--class-map, or a dict in "
                "Python)."
            )
        return index

    def _with_imagenet_prompts(self) -> "Classifier":
        from open_clip import IMAGENET_CLASSNAMES

        classifier = self.with_classes(IMAGENET_CLASSNAMES)
        classifier.is_imagenet = True
        return classifier


class GroupHead(nn.Module):
    """A head whose classes each score the mean probability of a group of another head's classes.

    Args:
        head: Maps features to the logits of the original classes.
        groups: For each new class, the indices of its original classes.
    """

    members: Tensor
    log_weights: Tensor

    def __init__(self, head: nn.Module, groups: Sequence[Sequence[int]]) -> None:
        super().__init__()
        self.head = head
        rows = [torch.tensor(group) for group in groups]
        padded = nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1)
        is_member = padded >= 0
        self.register_buffer("members", padded.clamp_min(0).long())
        self.register_buffer("log_weights", (is_member / is_member.sum(1, keepdim=True)).log())

    def forward(self, features: Tensor) -> Tensor:
        return (self.head(features)[:, self.members] + self.log_weights).logsumexp(-1)


def check_class_names(classes: Classes) -> list[str]:
    """Validate `classes`, and return its names without surrounding whitespace."""
    values = [] if isinstance(classes, str | set) else list(classes)
    names = [normalize_name(value) if isinstance(value, str) else "" for value in values]
    if len(names) < 2 or not all(names):
        raise GdalabError(f"classes must list at least two names, none empty, got {classes!r}.")
    return names


def is_unsure(logits: Tensor) -> Tensor:
    """Return [B] booleans: whether the confidence is nearer to chance than to certainty."""
    chance = 1 / logits.shape[1]
    return logits.softmax(1).amax(1) < (chance + 1) / 2


def entropy(logits: Tensor) -> Tensor:
    """Compute the entropy of softmax(logits), a measure of a prediction's uncertainty.

    Args:
        logits: A tensor [...,K] with the classes on its last axis.

    Returns:
        The entropies [...] in nats, from 0 (certain) to log K (uniform).

    Example:
        >>> gdalab.entropy(torch.zeros(1, 2))
        tensor([0.6931])
    """
    log_p = logits.log_softmax(-1)
    return -(log_p.exp() * log_p).sum(-1)


def log_mean_probability(logits: Tensor, dim: int) -> Tensor:
    """Average softmax(logits) along `dim`, and return the logarithm, which serves as logits."""
    return logits.log_softmax(-1).logsumexp(dim).log_softmax(-1)
