"""Calibration text that a causal model writes itself, as in LLM-QAT (Liu et al., 2023, arXiv:2305.17888)."""

import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from transformers import Cache, DynamicCache, DynamicLayer, GenerationConfig, LogitsProcessorList, PreTrainedModel

from ..errors import UserError
from ..progress import progress
from .tasks import WINDOW, Batch, CausalTask

_SAMPLE_LENGTH = 256
_CACHE_BYTES = 2**30  # A bound on the keys and values of the sequences that are sampled together.

Memoize = Callable[[Any, Callable[[], Tensor]], Tensor]
"""Gives the samples that were drawn for a key before, or draws them now."""


def draw_anew(key: Any, draw: Callable[[], Tensor]) -> Tensor:
    return draw()


class _RoomyLayer(DynamicLayer):
    """Writes each token's keys and values in place, where its parent copies the whole cache.

    `StaticCache` attends over the unused places too, which is slower and changes the samples by rounding.
    """

    def __init__(self, length: int) -> None:
        super().__init__()
        self.length, self.rooms = length, list[Tensor]()

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        start = self.get_seq_length()
        if not self.rooms:
            self.lazy_initialization(keys, values)
            self.rooms = [new.new_empty(*new.shape[:-2], self.length, new.shape[-1]) for new in (keys, values)]
        self.keys, self.values = (room[..., : start + keys.shape[-2], :] for room in self.rooms)
        self.keys[..., start:, :], self.values[..., start:, :] = keys, values
        return self.keys, self.values


def sample_batches(
    model: PreTrainedModel,
    task: CausalTask,
    *token_counts: int,
    memoize: Memoize = draw_anew,
    size: int = WINDOW,
) -> list[list[Batch]]:
    """For each count, that many tokens from the model's whole distribution, in batches of about `size`.

    Short samples are much cheaper than long ones, so several are packed into each window, as documents are.
    """
    window = min(task.window, size)
    length = min(_SAMPLE_LENGTH, window)
    per_window = window // length
    windows = [math.ceil(count / (per_window * length)) for count in token_counts]
    total = sum(windows) * per_window
    starts = [_first_tokens(task, total)]
    if total > 1 and 0 < len(opening := _chat_opening(task)) <= length // 2:
        starts = [starts[0][: total // 2], torch.tensor(opening).repeat(total - total // 2, 1)]
    with torch.random.fork_rng(devices=[]):  # Shuffling the data has moved the generator on, by the data's length.
        key = length, [start.tolist() for start in starts], torch.rand(4).tolist()
    samples = memoize(key, lambda: _sample(model, starts, length))
    mixed = samples[torch.randperm(total, generator=torch.Generator().manual_seed(0))]
    return [
        [task.batch(ids) for ids in part.split(size // window) if len(ids)]
        for part in mixed.view(-1, per_window * length).split(windows)
    ]


def _sample(model: PreTrainedModel, starts: list[Tensor], length: int) -> Tensor:
    config = model.config.get_text_config()
    bytes_each = 8 * length * getattr(config, "hidden_size", 1024) * getattr(config, "num_hidden_layers", 12)
    groups = [group for start in starts for group in start.chunk(math.ceil(len(start) * bytes_each / _CACHE_BYTES))]
    with progress("Sampling", sum(map(len, starts)) * length) as bar:
        streamer = SimpleNamespace(put=lambda tokens: bar.update(tokens.numel()), end=lambda: None)
        samples = [
            generate(model, group, length - group.shape[1], streamer, _roomy_cache(model, group, length), draw=True)
            for group in groups
        ]
    return torch.cat(samples).cpu()


@torch.no_grad()
def _roomy_cache(model: PreTrainedModel, ids: Tensor, length: int) -> Cache | None:
    """None where the model's own cache is not the plain one."""
    outputs = model(ids[:1, :1].to(model.device), use_cache=True, return_dict=True)
    own: Any = next((value for value in outputs.values() if isinstance(value, Cache)), None)
    if type(own) is not DynamicCache or any(type(layer) is not DynamicLayer for layer in own.layers):
        return None
    own.layers = [_RoomyLayer(length) for _ in own.layers]
    return own


@torch.no_grad()
def generate(
    model: PreTrainedModel,
    ids: Tensor,
    new_tokens: int,
    streamer: Any = None,
    cache: Cache | None = None,
    draw: bool = False,
    **settings: Any,
) -> Tensor:
    """`ids` and exactly `new_tokens` more, whatever the model's own generation config says.

    Each is the likeliest, or with `draw` a sample from the whole distribution.
    """
    ids, options = ids.to(model.device), {"streamer": streamer} | ({} if cache is None else {"cache": cache})
    processors = LogitsProcessorList([_drawn] if draw else [])
    # A config passed to `generate` has its unset fields filled from the model's, end-of-text token included.
    with patch.object(model, "generation_config", GenerationConfig(max_new_tokens=new_tokens, **settings)):
        return model.generate(ids, attention_mask=torch.ones_like(ids), logits_processor=processors, **options)


def _drawn(ids: Tensor, scores: Tensor) -> Tensor:
    """Scores whose best token is a sample. It takes one random number, where `multinomial` takes one for each token."""
    sums = scores.softmax(-1).cumsum_(-1)
    if not sums[:, -1].isfinite().all():
        raise UserError("The original model's outputs are not finite.")
    drawn = torch.searchsorted(sums, (1 - torch.rand_like(sums[:, -1:])) * sums[:, -1:])
    return sums.zero_().scatter_(1, drawn, 1)


def _chat_opening(task: CausalTask) -> list[int]:
    """A conversation up to the user's first word, from which a chat model writes a question and then its answer."""
    try:
        text = task.chat(("user", "\0")).partition("\0")[0] if task.tokenizer.chat_template else ""
    except UserError:
        return []
    ids = task.tokenizer(text, add_special_tokens=False).input_ids
    return ids if all(token < task.vocabulary for token in ids) else []


def _first_tokens(task: CausalTask, count: int) -> Tensor:
    """(count, 1): the token that starts a document, or random tokens where the model has none."""
    for token in (*task.special_tokens()[0][:1], task.tokenizer.bos_token_id, task.tokenizer.eos_token_id):
        if token is not None and token < task.vocabulary:
            return torch.full((count, 1), token)
    return torch.randint(min(task.vocabulary, len(task.tokenizer)), (count, 1))
