"""The sentence-transformers model around a transformer, if there is one."""

import json
import logging
from typing import Any, NamedTuple

from ..errors import explained, first_line
from .source import Source

logger = logging.getLogger(__name__)


class Unwrapped(NamedTuple):
    model: Any
    processor: Any = None
    encoder: Any = None  # the `SentenceTransformer`, if it embeds what the model makes of its tokens


def unwrap(model: Any) -> Unwrapped:
    """The transformer in a `SentenceTransformer` or a `CrossEncoder`. Anything else is given back."""
    if (inner := getattr(model, "transformers_model", None)) is None:
        return Unwrapped(model)
    pools = model.model_type == "SentenceTransformer"
    pools &= getattr(model[0], "module_output_name", None) == "token_embeddings"  # A router's is not.
    return Unwrapped(inner, model.processor, model if pools else None)


def has_pooling(source: Source) -> bool:
    """Whether its files describe a `SentenceTransformer`, and not another of that library's classes."""
    if not source.fetch("modules.json"):
        return False
    settings = source.fetch("config_sentence_transformers.json")
    with explained(f"Cannot read {settings}", AttributeError, ValueError):
        return not settings or json.loads(settings.read_bytes()).get("model_type") in (None, "SentenceTransformer")


def open_sentence_model(source: Source, device: str) -> Any:
    from sentence_transformers import SentenceTransformer  # It takes seconds to import.

    options: dict[str, Any] = {"revision": source.revision, "trust_remote_code": source.trust_remote_code}
    return SentenceTransformer(source.name, device=device, local_files_only=source.is_local, **options)


def open_encoder(source: Source) -> Any:
    """The `SentenceTransformer` that the source's files describe, or None."""
    try:
        if not has_pooling(source):
            return None
        # Its own copy of the weights is only mapped from the files, and never runs.
        whole = open_sentence_model(source, "cpu")
    except (AttributeError, ImportError, LookupError, OSError, RuntimeError, TypeError, ValueError) as error:
        logger.warning("The pooling of %s cannot be opened, so raw outputs stand in: %s", source, first_line(error))
        return None
    return unwrap(whole).encoder
