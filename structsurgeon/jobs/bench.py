"""Time a converted model against its original, interleaved, so that both meet the same machine."""

import copy
import functools
import statistics
import time
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from transformers import PreTrainedModel

from ..checkpoint.source import load_config, load_model, load_processor, require_alike, require_device, surgery_record
from ..data.corpus import Example
from ..data.sampling import generate
from ..data.tasks import CausalTask, TextTask, task_for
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
    require_alike(converted, original)
    task = task_for(converted, load_processor(checkpoint))
    if not isinstance(task, TextTask):
        raise UserError("bench times only models that read text.")
    speed = compare_speed(lambda: nullcontext(original), lambda: nullcontext(converted), task, rounds=7)
    return {"checkpoint": checkpoint, "against": against, "speed": speed}


@torch.no_grad()
def compare_speed(original: Variant, converted: Variant, task: TextTask, rounds: int) -> dict[str, Any]:
    """Median seconds for a long prompt and, where the model is causal, for each new token."""
    narrow = copy.copy(task)
    narrow.window = min(_PROMPT_TOKENS, task.window - 1)
    batch = narrow.batches([Example(" ".join(["a", "word"] * _PROMPT_TOKENS))], tokens=1)[0]
    with original() as model:
        ids, dtype = batch.inputs["input_ids"].to(model.device), str(model.dtype).removeprefix("torch.")
    speed = {
        "device": ids.device.type,
        "dtype": dtype,
        "threads": torch.get_num_threads(),
        "prompt_tokens": ids.numel(),
    }
    workloads: dict[str, tuple[Callable[[PreTrainedModel], Any], int]]
    if isinstance(task, CausalTask):
        steps = min(_NEW_TOKENS, ids.numel())
        workloads = {
            "prompt": (functools.partial(generate, ids=ids, new_tokens=1), 1),
            "token": (functools.partial(generate, ids=ids[:, :1], new_tokens=steps), steps),
        }
    else:
        workloads = {"prompt": (functools.partial(task.run, batch=batch), 1)}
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
