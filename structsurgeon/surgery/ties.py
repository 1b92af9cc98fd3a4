"""Take quantized embeddings out of the weights that transformers ties, replaces and resizes, and give them back."""

import functools
from collections import Counter
from collections.abc import Iterator
from typing import Any

from torch import nn

from ..errors import UserError
from ..integrations.transformers import exchange_ties
from ..nn.embedding import EmbeddingReader


def release_ties(model: nn.Module) -> None:
    """The readers of a quantized embedding share it by themselves, and have no parameter for transformers to tie."""
    uses = Counter(each.table for each in model.modules() if isinstance(each, EmbeddingReader))
    for part in _models_with_readers(model):
        readers = {
            f"{name}.weight"
            for name, each in part.named_modules(remove_duplicate=False)
            if isinstance(each, EmbeddingReader)
        }
        ties = {
            target: source for target, source in part.all_tied_weights_keys.items() if not readers & {target, source}
        }
        part.dense_ties = exchange_ties(part, ties, dict(ties))
        inputs, outputs = _vocabulary_layers(part)
        if isinstance(inputs, EmbeddingReader) or isinstance(outputs, EmbeddingReader):
            part.resize_token_embeddings = functools.partial(_refuse_resizing, part)
        if isinstance(inputs, EmbeddingReader) and uses[inputs.table] > 1:
            part.set_input_embeddings = functools.partial(_refuse_replacing, part, inputs.table)


def restore_ties(model: nn.Module) -> None:
    """Before the embeddings become dense again."""
    for part in (part for part in model.modules() if "dense_ties" in vars(part)):
        exchange_ties(part, *vars(part).pop("dense_ties"))
        for name in ("resize_token_embeddings", "set_input_embeddings"):
            vars(part).pop(name, None)


def _models_with_readers(model: Any) -> list[Any]:
    models = (part for part in model.modules() if hasattr(part, "all_tied_weights_keys"))
    return [part for part in models if any(isinstance(each, EmbeddingReader) for each in part.modules())]


def _vocabulary_layers(model: Any) -> Iterator[nn.Module | None]:
    for getter in (model.get_input_embeddings, model.get_output_embeddings):
        try:
            yield getter()
        except (NotImplementedError, AttributeError):
            yield None


def _refuse_replacing(model: Any, matrix: nn.Module, *args: nn.Module, **kwargs: nn.Module) -> None:
    """`tie_weights` could not hand the new embedding on. A wrapper of the present one changes no weight."""
    (new,) = *args, *kwargs.values()
    if not any(isinstance(each, EmbeddingReader) and each.table is matrix for each in new.modules()):
        raise UserError(
            "This quantized embedding is tied to other layers, so it cannot be replaced. Replace the original's "
            "before you convert it, or convert it with --exclude embeddings --exclude head."
        )
    if new is not model.get_input_embeddings():
        type(model).set_input_embeddings(model, new)


def _refuse_resizing(
    model: Any, new_num_tokens: int | None = None, pad_to_multiple_of: int | None = None, *_: Any, **__: Any
) -> nn.Module:
    embeddings = model.get_input_embeddings()
    rows = embeddings.weight.shape[0]
    if new_num_tokens not in (None, rows) or rows % (pad_to_multiple_of or 1):
        raise UserError(
            "A quantized embedding cannot be resized. Resize the original before you convert it, or convert it "
            "with --exclude embeddings --exclude head."
        )
    return embeddings
