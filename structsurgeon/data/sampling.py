"""Text from a causal model itself."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel

from ..progress import progress
from .tasks import WINDOW, Batch, CausalTask

_SAMPLE_LENGTH = 256
_CACHE_BYTES = 2**30  # A bound on the keys and values of the sequences that are sampled together.


class _Ticker:
    """A streamer for `generate` that only counts tokens."""

    def __init__(self, bar: Any) -> None:
        self.bar = bar

    def put(self, tokens: Tensor) -> None:
        self.bar.update(tokens.numel())

    def end(self) -> None:
        pass


def sample_batches(model: PreTrainedModel, task: CausalTask, *token_counts: int) -> list[list[Batch]]:
    """For each count, batches of that many tokens from the model's own distribution, with no truncation of it.

    Short samples are much cheaper than long ones, so several are packed into each window, as documents are.
    """
    length = min(_SAMPLE_LENGTH, task.window)
    per_window = task.window // length
    windows = [math.ceil(count / (per_window * length)) for count in token_counts]
    total = sum(windows) * per_window
    config = model.config.get_text_config()
    bytes_each = 8 * length * getattr(config, "hidden_size", 1024) * getattr(config, "num_hidden_layers", 12)
    rounds = math.ceil(total * bytes_each / _CACHE_BYTES)
    starts = _first_tokens(task, total).to(model.device)
    with progress("Sampling", total * length) as bar:
        samples = [
            generate(model, group, length - 1, streamer=_Ticker(bar), do_sample=True, top_k=0)
            for group in starts.chunk(rounds)
        ]
    packed = torch.cat(samples).cpu().view(-1, per_window * length)
    return [
        [task.batch(ids) for ids in part.split(max(1, WINDOW // task.window)) if len(ids)]
        for part in packed.split(windows)
    ]


@torch.no_grad()
def generate(model: PreTrainedModel, ids: Tensor, new_tokens: int, streamer: Any = None, **settings: Any) -> Tensor:
    """`ids` and exactly `new_tokens` more, whatever the model's own generation config says."""
    with _generation_config(model, GenerationConfig(max_new_tokens=new_tokens, **settings)):
        return model.generate(ids, attention_mask=torch.ones_like(ids), streamer=streamer)


@contextmanager
def _generation_config(model: PreTrainedModel, config: GenerationConfig) -> Iterator[None]:
    # A config passed to `generate` has its unset fields filled from the model's, end-of-text token included.
    own, model.generation_config = model.generation_config, config
    try:
        yield
    finally:
        model.generation_config = own


def _first_tokens(task: CausalTask, count: int) -> Tensor:
    """(count, 1): the token that starts a document, or random tokens where the model has none."""
    for token in (*task.special_tokens()[0][:1], task.tokenizer.bos_token_id, task.tokenizer.eos_token_id):
        if token is not None and token < task.vocabulary:
            return torch.full((count, 1), token)
    return torch.randint(min(task.vocabulary, len(task.tokenizer)), (count, 1))
