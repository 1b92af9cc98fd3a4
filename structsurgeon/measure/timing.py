"""Time two models on the same work, interleaved, so that both meet the same machine."""

import copy
import functools
import io
import statistics
import time
from collections.abc import Callable
from typing import Any

import soundfile
import torch
from PIL import Image
from transformers import CompileConfig, PreTrainedModel

from ..data.corpus import AUDIO, Example
from ..data.sampling import generate
from ..data.tasks import CausalTask, Task, TextTask
from ..integrations.transformers import compile_on_any_device
from ..kernels import cpu
from ..progress import progress
from ..runtime.forward import why_not_fused
from .scores import Variant

_PROMPT_TOKENS, _NEW_TOKENS, _BATCH = 512, 24, 8

Workloads = dict[str, tuple[Callable[[PreTrainedModel], Any], int]]
"""For each name, the work and the number of steps that it takes."""


@torch.no_grad()
def compare_speed(
    original: Variant, converted: Variant, task: Task, rounds: int, *, batch: bool = False, compiled: bool = False
) -> dict[str, Any]:
    """Median seconds to prefill a long prompt and, where the model is causal, to decode each token."""
    tokens, workloads = workloads_for(task, batch)
    if compiled:  # The first round compiles, and the median leaves it out.
        work, steps = workloads["token"]
        workloads["compiled"] = functools.partial(work, **compiling()), steps
    with original() as model:
        speed: dict[str, Any] = {"device": model.device.type, "dtype": str(model.dtype).removeprefix("torch.")}
    speed |= {"threads": torch.get_num_threads(), "kernels": cpu.instruction_set()}
    speed["prompt_tokens"] = tokens
    with progress("Timing", len(workloads) * rounds) as bar:
        for name, (work, steps) in workloads.items():
            times = []
            for _ in range(rounds):
                times.append([seconds(variant, work) / steps for variant in (original, converted)])
                bar.update()
            before, after = map(statistics.median, zip(*times, strict=True))
            speed[name] = {"before": before, "after": after}
    return speed


def compiling() -> dict[str, Any]:
    """The settings with which `generate` compiles its step as one graph."""
    options = {"size_asserts": False}  # The graph's guards have checked the same sizes.
    config = CompileConfig(fullgraph=True, mode=None, options=options)
    compile_on_any_device(config)
    return {"cache_implementation": "static", "compile_config": config}


def workloads_for(task: Task, with_batch: bool) -> tuple[int | None, Workloads]:
    """The length of the prompt, if the input is text, and the work."""
    if isinstance(task, TextTask):
        task = copy.copy(task)
        task.window = min(_PROMPT_TOKENS, task.window - 1)
        one = task.batches([Example(" ".join(["a", "word"] * _PROMPT_TOKENS))], tokens=1)[0]
    else:
        one = task.batches([_blank(task.media)], tokens=1)[0]
    ids = one.inputs["input_ids"] if isinstance(task, TextTask) else None
    workloads: Workloads = {"prompt": (functools.partial(task.run, batch=one), 1)}
    if ids is not None and isinstance(task, CausalTask):
        steps = min(_NEW_TOKENS, ids.numel())
        workloads = {
            "prompt": (functools.partial(generate, ids=ids, new_tokens=1), 1),
            "token": (functools.partial(generate, ids=ids[:, :1], new_tokens=steps), steps),
        }
        if with_batch:
            workloads["batch"] = functools.partial(generate, ids=ids[:, :1].repeat(_BATCH, 1), new_tokens=steps), steps
    elif with_batch and not task.one_at_a_time:
        inputs = {name: tensor.repeat(_BATCH, 1) for name, tensor in one.inputs.items()}
        labels = None if one.labels is None else torch.cat([one.labels] * _BATCH)
        workloads["batch"] = functools.partial(task.run, batch=type(one)(inputs, labels, one.media * _BATCH)), 1
    return None if ids is None else ids.numel(), workloads


def _blank(media: str | None) -> Example:
    """A black image, or five seconds of silence."""
    file = io.BytesIO()
    if media == AUDIO:
        soundfile.write(file, [0.0] * 80_000, 16_000, format="wav")
    else:
        Image.new("RGB", (224, 224)).save(file, "png")
    return Example("a word", media=file.getvalue())


def seconds(variant: Variant, work: Callable[[Any], Any]) -> float:
    with variant() as model:
        if isinstance(model, torch.nn.Module):
            why_not_fused(model)  # That prepares the fused step, which a model's first call would otherwise do.
        start = time.perf_counter()
        work(model)
        if model.device.type != "cpu":
            torch.accelerator.synchronize(model.device)
        return time.perf_counter() - start
