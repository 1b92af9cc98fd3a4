"""Time a converted model against its original, interleaved, so that both meet the same machine."""

import functools
import statistics
import time
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from transformers import PreTrainedModel

from ..checkpoint.source import load_config, load_model, require_device, surgery_record
from ..data.sampling import generate
from ..data.tasks import is_causal, reads_text
from ..errors import UserError
from ..progress import progress
from .scores import Variant

_PROMPT_TOKENS, _NEW_TOKENS = 512, 24


def bench(checkpoint: str, against: str | None = None, device: str = "cpu") -> dict[str, Any]:
    require_device(device)
    against = against or (surgery_record(load_config(checkpoint)) or {}).get("source")
    if not against:
        raise UserError(f"{checkpoint} does not name an original. Pass --against MODEL.")
    original, converted = (load_model(source, device) for source in (against, checkpoint))
    if not (reads_text(original) and reads_text(converted)):
        raise UserError("bench times only models that read text.")
    speed = compare_speed(lambda: nullcontext(original), lambda: nullcontext(converted), rounds=7)
    return {"checkpoint": checkpoint, "against": against, "speed": speed}


@torch.no_grad()
def compare_speed(original: Variant, converted: Variant, rounds: int) -> dict[str, Any]:
    """Median seconds for a long prompt and, where the model generates, for each new token."""
    with original() as model:
        positions = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 0
        length = min(_PROMPT_TOKENS, positions - 2) if positions > 2 else _PROMPT_TOKENS
        vocabulary = model.get_input_embeddings().weight.shape[0]
        ids = torch.randint(vocabulary, (1, length), generator=torch.Generator().manual_seed(0)).to(model.device)
        workloads: dict[str, tuple[Callable[[PreTrainedModel], Any], int]]
        if is_causal(model):
            steps = min(_NEW_TOKENS, length)
            workloads = {
                "prompt": (functools.partial(generate, ids=ids, new_tokens=1), 1),
                "token": (functools.partial(generate, ids=ids[:, :1], new_tokens=steps), steps),
            }
        else:
            decoder = {"decoder_input_ids": ids[:, :1]} if getattr(model.config, "is_encoder_decoder", False) else {}
            workloads = {"prompt": (lambda model: model(input_ids=ids, **decoder), 1)}
        speed = {"device": model.device.type, "threads": torch.get_num_threads(), "prompt_tokens": length}
        speed["dtype"] = str(model.dtype).removeprefix("torch.")
    with progress("Timing", len(workloads) * rounds) as bar:
        for name, (work, steps) in workloads.items():
            times = []
            for _ in range(rounds):
                times.append([_seconds(variant, work) / steps for variant in (original, converted)])
                bar.update()
            before, after = map(statistics.median, zip(*times, strict=True))
            speed[name] = {"before": before, "after": after}
    return speed


def _seconds(variant: Variant, work: Callable[[PreTrainedModel], Any]) -> float:
    with variant() as model:
        start = time.perf_counter()
        work(model)
        if model.device.type != "cpu":
            torch.accelerator.synchronize()
        return time.perf_counter() - start
