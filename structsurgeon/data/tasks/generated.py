"""Text that a model writes freely, and its score: chrF (Popović, 2015), or the word error rate."""

import functools
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from accelerate.utils import extract_model_from_parallel
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from transformers.utils import logging

from ...integrations.sacrebleu import score_of_counts, sentence_counts
from .base import failing_as
from .metrics import Metric

_UNSPACED = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]")  # Thai to Chinese


class Written(NamedTuple):
    text: str
    truth: str | None  # what the data gives for it


@torch.no_grad()
def generate_greedily(model: nn.Module, inputs: dict[str, Tensor], tokens: int, **options: Any) -> Any:
    """What `generate` returns, for at most so many new tokens. The model may be wrapped for training."""
    writer = extract_model_from_parallel(model)
    sharded = isinstance(writer, FSDPModule)
    if sharded:  # `generate` calls the encoder alone, which has a share in the whole model's own weights.
        writer.unshard()
    options |= {"do_sample": False, "num_beams": 1, "num_return_sequences": 1, "return_dict_in_generate": True}
    with failing_as(type(writer).__name__), _quiet():
        inputs = {name: tensor.to(writer.device) for name, tensor in inputs.items()}
        output = writer.generate(**inputs, max_new_tokens=tokens, max_length=None, **options)
    if sharded:
        writer.reshard()
    return output


@contextmanager
def _quiet() -> Iterator[None]:
    """Whisper would warn of our settings at every call, and a user can change none of them."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)


def room_for(tokens: int) -> int:
    """The most that a model may write where so many tokens are expected. A damaged one may never stop."""
    return 16 + 2 * tokens


def chrf(own: Sequence[Written], reference: Sequence[Written] | None) -> list[Metric]:
    """Of the whole corpus, from the counts that sacreBLEU's own bootstrap resamples."""
    from sacrebleu.metrics import CHRF

    metric = CHRF()

    def of_totals(totals: Tensor) -> Tensor:
        rows = totals.reshape(-1, totals.shape[-1]).tolist()
        scores = [score_of_counts(metric, row) / 100 if any(row) else 1 for row in rows]
        return totals.new_tensor(scores).reshape(totals.shape[:-1])

    return _metrics("chrf", own, reference, functools.partial(sentence_counts, metric), of_totals=of_totals)


def word_error_rate(own: Sequence[Written], reference: Sequence[Written] | None) -> list[Metric]:
    import jiwer

    def counts(text: str, truth: str) -> Any:
        found = jiwer.process_words(_spoken(truth), _spoken(text))
        missed = found.substitutions + found.deletions
        return missed + found.insertions, missed + found.hits

    def of_totals(totals: Tensor) -> Tensor:
        return totals[..., 0] / totals[..., 1].clamp_min(1)

    return _metrics("word_error_rate", own, reference, counts, of_totals=of_totals, lower_is_better=True)


def _spoken(text: str) -> str:
    """With no letter case or punctuation. In scripts that have no spaces, a character counts as a word."""
    text = re.sub("['\u2019]", "", unicodedata.normalize("NFKC", text).casefold())
    text = "".join(" " if unicodedata.category(character)[0] == "P" else character for character in text)
    return " ".join(_UNSPACED.sub(r" \g<0> ", text).split())


def _metrics(
    name: str,
    own: Sequence[Written],
    reference: Sequence[Written] | None,
    counts: Callable[[str, str], Sequence[int]],
    **options: Any,
) -> list[Metric]:
    """Against the data's texts or, where it has none, against the original's."""
    truths = {at: each.truth for at, each in enumerate(own) if each.truth}
    if not truths:
        name, truths = f"{name}_against_original", dict(enumerate(each.text for each in reference or ()))

    def sums(side: Sequence[Written]) -> Tensor:
        return torch.tensor([counts(side[at].text, truth) for at, truth in truths.items()], dtype=torch.float64)

    return [Metric(name, sums(own), None if reference is None else sums(reference), **options)] if truths else []
