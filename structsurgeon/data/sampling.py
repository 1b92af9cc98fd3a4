"""Calibration text that a causal model writes itself, as in LLM-QAT (Liu et al., 2023, arXiv:2305.17888)."""

import functools
import math
from collections.abc import Callable
from contextlib import suppress
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import psutil
import torch
from torch import Tensor, nn
from transformers import Cache, DynamicCache, DynamicLayer, GenerationConfig, LogitsProcessorList, PreTrainedModel

from ..errors import UserError
from ..progress import progress
from .tasks import WINDOW, Batch, CausalTask

SAMPLE_LENGTH = 256
_CACHE_BYTES = 2**31  # for the keys and values of the sequences that are sampled together, in a small model
_FREE = -1  # in a sample's opening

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
    length = min(SAMPLE_LENGTH, window)
    per_window = window // length
    windows = [math.ceil(count / (per_window * length)) for count in token_counts]
    total = sum(windows) * per_window
    openings = _first_tokens(task, total)
    if total > 1 and 0 < len(chat := _chat_opening(task)) <= length // 2:
        openings = nn.functional.pad(openings, (0, len(chat) - 1), value=_FREE)
        openings[total // 2 :] = torch.tensor(chat)
    groups = openings.chunk(max(1, math.ceil(total / sequences_at_once(model, length))))
    with torch.random.fork_rng(devices=[]):  # Shuffling the data has moved the generator on, by the data's length.
        seeds = torch.randint(2**62, (len(groups),)).tolist()
    with progress("Sampling", total * length) as bar:
        parts = []
        for group, seed in zip(groups, seeds, strict=True):
            draw = functools.partial(_sample, model, group, length, seed, bar.update)
            parts.append(memoize((length, group.tolist(), seed), draw))
            bar.update(sum(map(Tensor.numel, parts)) - bar.n)
    samples = torch.cat(parts)
    mixed = samples[torch.randperm(total, generator=torch.Generator().manual_seed(0))]
    return [
        [task.batch(ids) for ids in part.split(size // window) if len(ids)]
        for part in mixed.view(-1, per_window * length).split(windows)
    ]


def cache_bytes(model: PreTrainedModel) -> int:
    """Of one token's keys and values. Where the config does not tell, it is a guess."""
    config, width, depth = model.config.get_text_config(), 1024, 12
    with suppress(AttributeError, RuntimeError, TypeError):  # Gemma 4 refuses to give one value for all its blocks.
        width, depth = int(config.hidden_size), int(config.num_hidden_layers)
        head = getattr(config, "head_dim", None) or width // config.num_attention_heads
        width = int(config.num_key_value_heads) * head
    itemsize = 4 if model.device.type in ("cpu", "meta") else model.dtype.itemsize
    return 2 * itemsize * width * depth


def sequences_at_once(model: PreTrainedModel, length: int = SAMPLE_LENGTH) -> int:
    """Every step reads all the weights, so the cache may take as much as those, within a sixth of the memory."""
    is_shared = model.device.type in ("cpu", "meta", "mps")
    memory = psutil.virtual_memory().total if is_shared else torch.accelerator.get_memory_info(model.device)[1]
    room = min(max(_CACHE_BYTES, 2 * model.num_parameters()), memory // 6)
    return max(1, room // (length * cache_bytes(model)))


def _sample(model: PreTrainedModel, openings: Tensor, length: int, seed: int, advance: Callable[[int], Any]) -> Tensor:
    """openings: (sequences, tokens), which may end in _FREE. All go side by side, so that the weights are read once."""
    first, given = openings[:, :1], openings.to(model.device)
    streamer = SimpleNamespace(put=lambda tokens: advance(tokens.numel()), end=lambda: None)

    def choose(ids: Tensor, scores: Tensor) -> Tensor:
        return _drawn(scores, given[:, ids.shape[1], None] if ids.shape[1] < given.shape[1] else None)

    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return generate(model, first, length - 1, streamer, _roomy_cache(model, first, length), choose).cpu()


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
    choose: Callable[[Tensor, Tensor], Tensor] | None = None,
    **settings: Any,
) -> Tensor:
    """`ids` and exactly `new_tokens` more, whatever the model's own generation config says.

    Each has the best score, after `choose` has changed the scores.
    """
    ids, options = ids.to(model.device), {"streamer": streamer} | ({} if cache is None else {"cache": cache})
    processors = LogitsProcessorList([choose] if choose else [])
    # A config passed to `generate` has its unset fields filled from the model's, end-of-text token included.
    with patch.object(model, "generation_config", GenerationConfig(max_new_tokens=new_tokens, **settings)):
        return model.generate(ids, attention_mask=torch.ones_like(ids), logits_processor=processors, **options)


def _drawn(scores: Tensor, given: Tensor | None = None) -> Tensor:
    """Scores whose best token is the given one, or a sample. That takes one random number, unlike `multinomial`."""
    sums = scores.softmax(-1).cumsum_(-1)
    if not sums[:, -1].isfinite().all():
        raise UserError("The original model's outputs are not finite.")
    drawn = torch.searchsorted(sums, (1 - torch.rand_like(sums[:, -1:])) * sums[:, -1:])
    return sums.zero_().scatter_(1, drawn if given is None else given.where(given != _FREE, drawn), 1)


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
