"""Zero-shot models from open_clip (CLIP, SigLIP, CoCa): the text tower, the head and loading."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gdalab.models.hub import import_transformers, skip_weight_init, wrap_load_errors
from gdalab.models.preprocess import Preprocess
from gdalab.utils.errors import GdalabError, make_unknown_name_error

PROMPT_PREFIX = "a photo of a"
PROMPT_BATCH_SIZE = 100


class TextTower(nn.Module):
    """Maps tokenized prompts to embeddings, in fp32.

    Args:
        model: An open_clip model without its image encoder. It is frozen in place.
        tokenizer: Its open_clip tokenizer.
    """

    def __init__(self, model: Any, tokenizer: Any) -> None:
        super().__init__()
        self.model = model.eval().requires_grad_(False)
        self.tokenizer = tokenizer
        # OpenAI's design has causal attention, so the padding after a prompt can be dropped.
        has_attention_mask = getattr(model, "attn_mask", None) is not None
        self.is_causal = has_attention_mask and model.text_pool_type == "argmax"

    def tokenize(self, prompts: Sequence[str]) -> Tensor:
        """Return the token ids [N,L] of `prompts`, on the model's device."""
        self._check_lengths(prompts)
        tokens = self.tokenizer(list(prompts))
        if self.is_causal:
            max_length = int(tokens.argmax(1).max()) + 1  # the end token has the highest id
            tokens = tokens[:, :max_length]
        return tokens.to(self.model.logit_scale.device)

    def tokenize_classes(self, classes: Sequence[str]) -> Tensor:
        """Return the token ids of "a photo of a {name}." for each name in `classes`."""
        return self.tokenize([f"{PROMPT_PREFIX} {name}." for name in classes])

    def forward(self, tokens: Tensor, context: Tensor | None = None) -> Tensor:
        """Encode prompts.

        Args:
            tokens: Token ids [N,L].
            context: Embeddings [n,D] that replace each prompt's first n words. Causal towers only.

        Returns:
            L2-normalized embeddings [N,D].
        """
        model = self.model
        if not self.is_causal:
            return F.normalize(model.encode_text(tokens), dim=-1)
        length = tokens.shape[1]
        x = model.token_embedding(tokens)
        if context is not None:
            start_token = x[:, :1]
            suffix = x[:, 1 + len(context) :]
            x = torch.cat([start_token, context.expand(len(x), -1, -1), suffix], dim=1)
        x = x + model.positional_embedding[:length]
        x = model.transformer(x, attn_mask=model.attn_mask[:length, :length])
        end_token = x[torch.arange(len(x), device=x.device), tokens.argmax(1)]
        x = model.ln_final(end_token)
        projection = model.text_projection
        return F.normalize(projection(x) if callable(projection) else x @ projection, dim=-1)

    def _check_lengths(self, prompts: Sequence[str]) -> None:
        """Tokenizers truncate silently. A prompt fits if one more position shows one more word."""
        max_length = self.tokenizer.context_length
        tokens = self.tokenizer(list(prompts), context_length=max_length + 1)
        extended_prompts = [f"{prompt} a" for prompt in prompts]
        extended_tokens = self.tokenizer(extended_prompts, context_length=max_length + 1)
        for prompt, original, extended in zip(prompts, tokens, extended_tokens, strict=True):
            if original.equal(extended):
                raise GdalabError(
                    f"The prompt that starts with {prompt[:60]!r} exceeds this model's limit of "
                    f"{max_length} tokens. Shorten the class name or the prompt."
                )


class ZeroShotHead(nn.Module):
    """Computes logits z = scale·v·Tᵀ + bias from image features v and class embeddings T.

    Args:
        text: The text tower, which provides T, the scale and SigLIP's bias.
        classes: The class names.
    """

    embeddings: Tensor
    prompt_embeddings: Tensor

    def __init__(self, text: TextTower, classes: Sequence[str]) -> None:
        super().__init__()
        self.scale = float(text.model.logit_scale.exp())
        self.bias = float(getattr(text.model, "logit_bias", None) or 0)
        embeddings = []
        with torch.no_grad():
            for start in range(0, len(classes), PROMPT_BATCH_SIZE):
                tokens = text.tokenize_classes(classes[start : start + PROMPT_BATCH_SIZE])
                embeddings.append(text(tokens))
        self.register_buffer("embeddings", torch.cat(embeddings))
        # A run's fingerprint compares the two, to detect edited embeddings on any host.
        self.register_buffer("prompt_embeddings", self.embeddings.clone(), persistent=False)

    def forward(self, features: Tensor, embeddings: Tensor | None = None) -> Tensor:
        """Return logits for `features`. A method that tunes prompts passes its own `embeddings`."""
        if embeddings is None:
            embeddings = self.embeddings
        return self.scale * features @ embeddings.T + self.bias


def load_towers(
    name: str, source: str, pretrained: bool, skip_init: bool
) -> tuple[nn.Module, TextTower, Preprocess]:
    """Load an open_clip model.

    Args:
        name: The model's name in error messages.
        source: "open_clip:ARCHITECTURE:WEIGHTS".
        pretrained: Whether to load the weights.
        skip_init: Whether to skip random initialization.

    Returns:
        The image tower, the text tower and the image preprocessing.
    """
    import open_clip

    architecture, _, weights = source.removeprefix("open_clip:").partition(":")
    architectures = open_clip.list_models()
    if architecture not in architectures or not weights:
        raise make_unknown_name_error("open_clip:ARCHITECTURE:WEIGHTS", source, architectures)
    # Without force_quick_gelu, open_clip builds the wrong activation and only warns.
    quick_gelu = open_clip.get_pretrained_cfg(architecture, weights).get("quick_gelu", False)
    with wrap_load_errors(name, f"name a weights file: open_clip:{architecture}:FILE"):
        tokenizer = _load_tokenizer(name, architecture)
        with skip_weight_init(skip_init):
            model = open_clip.create_model(
                architecture, weights if pretrained else None, force_quick_gelu=quick_gelu
            )
    config = model.visual.preprocess_cfg
    preprocess = Preprocess(
        size=config["size"] if isinstance(config["size"], int) else config["size"][0],
        kernel=config["interpolation"],
        mean=config["mean"],
        std=config["std"],
        squash=config["resize_mode"] == "squash",
    )
    image_tower = _pop_image_tower(model)
    return image_tower, TextTower(model, tokenizer), preprocess


def find_open_clip_source(repository: str) -> str | None:
    """Return "open_clip:ARCHITECTURE:WEIGHTS" for a Hugging Face `repository`, or None."""
    import open_clip

    for architecture, weights in open_clip.list_pretrained():
        hub_id = open_clip.get_pretrained_cfg(architecture, weights).get("hf_hub", "")
        if hub_id.rstrip("/") == repository:
            return f"open_clip:{architecture}:{weights}"
    return None


def _load_tokenizer(name: str, architecture: str) -> Any:
    import open_clip

    repository = open_clip.get_model_config(architecture)["text_cfg"].get("hf_tokenizer_name")
    if not repository:
        return open_clip.get_tokenizer(architecture)
    transformers = import_transformers(name)
    if repository.startswith("timm/"):
        # SigLIP's repositories have no config.json, and requesting it fails when offline.
        return open_clip.get_tokenizer(architecture, config=transformers.PretrainedConfig())
    return open_clip.get_tokenizer(architecture)


class _CocaImageTower(nn.Module):
    """CoCa's image encoder also returns caption tokens, which only `encode_image` discards."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        return self.model.encode_image(x, normalize=False)


def _pop_image_tower(model: Any) -> nn.Module:
    """Remove the image encoder from `model`, and return it."""
    tower = model.visual
    if hasattr(model, "text_decoder"):
        del model.text_decoder
        # The memo makes the copy omit the text tower and share the image tower.
        image_model = copy.deepcopy(model, memo={id(model.text): None, id(tower): tower})
        tower = _CocaImageTower(image_model)
    del model.visual
    return tower
