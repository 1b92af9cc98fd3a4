"""Time a converted model against its original, interleaved, so that both meet the same machine."""

import copy
import functools
import io
import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from typing import Any

import psutil
import soundfile
import torch
from PIL import Image
from torch import nn
from transformers import PreTrainedModel

from ..checkpoint.loader import saved_tensors
from ..checkpoint.source import Source, require_alike
from ..data.corpus import AUDIO, IMAGE, Corpus, Example
from ..data.sampling import generate
from ..data.tasks import CausalTask, Task, TextTask, task_for
from ..errors import UserError
from ..kernels import cpu
from ..progress import progress
from .placement import require_device
from .scores import Variant, as_is

_PROMPT_TOKENS, _NEW_TOKENS, _BATCH = 512, 24, 8

Workloads = dict[str, tuple[Callable[[PreTrainedModel], Any], int]]
"""For each name, the work and the number of steps that it takes."""


def bench(checkpoint: Source, against: str | None = None, device: str = "cpu") -> dict[str, Any]:
    require_device(device)
    if (source := checkpoint.original(against)) is None:
        raise UserError(f"{checkpoint} does not name an original. Pass --against MODEL.")
    require_alike(*(each.skeleton() for each in (checkpoint, source)))
    # Each in a fresh process, and before this one grows, since a child starts from its parent's peak.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        before, after = pool.map(_memory, (source, checkpoint), [device] * 2)
    original, converted = source.model(device), checkpoint.model(device)
    for parameter in (*original.parameters(), *converted.parameters()):
        # Some files, GPT-2's among them, map their weights unaligned, which would slow the original unfairly.
        parameter.data = parameter.data.clone()
    task = _task(converted, checkpoint.processor())
    speed = compare_speed(as_is(original), as_is(converted), task, rounds=9, batch=True)
    limit = None
    if "token" in speed:
        read = {"before": _bytes_per_token(original), "after": _bytes_per_token(converted)}
        limit = {"bytes": read, "bytes_per_second": _bandwidth(device)}
    memory = {name: {"before": before[name], "after": after[name]} for name in before}
    return {"checkpoint": checkpoint.name, "against": source.name, "speed": speed, "memory": memory, "limit": limit}


@torch.no_grad()
def compare_speed(
    original: Variant, converted: Variant, task: Task, rounds: int, *, batch: bool = False
) -> dict[str, Any]:
    """Median seconds for a long prompt and, where the model is causal, for each new token."""
    tokens, workloads = _workloads(task, batch)
    with original() as model:
        speed: dict[str, Any] = {"device": model.device.type, "dtype": str(model.dtype).removeprefix("torch.")}
    speed |= {"threads": torch.get_num_threads(), "kernels": cpu.instruction_set()}
    speed["prompt_tokens"] = tokens
    with progress("Timing", len(workloads) * rounds) as bar:
        for name, (work, steps) in workloads.items():
            times = []
            for _ in range(rounds):
                times.append([_seconds(variant, work) / steps for variant in (original, converted)])
                bar.update()
            before, after = map(statistics.median, zip(*times, strict=True))
            speed[name] = {"before": before, "after": after}
    return speed


def _workloads(task: Task, with_batch: bool) -> tuple[int | None, Workloads]:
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


def _task(model: PreTrainedModel, processor: Any) -> Task:
    media = {"input_ids": None, "input_features": AUDIO, "input_values": AUDIO}.get(model.main_input_name, IMAGE)
    return task_for(model, processor, Corpus("", [], media))


def _blank(media: str | None) -> Example:
    """A black image, or five seconds of silence."""
    file = io.BytesIO()
    if media == AUDIO:
        soundfile.write(file, [0.0] * 80_000, 16_000, format="wav")
    else:
        Image.new("RGB", (224, 224)).save(file, "png")
    return Example("a word", media=file.getvalue())


def _seconds(variant: Variant, work: Callable[[Any], Any]) -> float:
    with variant() as model:
        start = time.perf_counter()
        work(model)
        if model.device.type != "cpu":
            torch.accelerator.synchronize(model.device)
        return time.perf_counter() - start


@torch.no_grad()
def _memory(source: Source, device: str) -> dict[str, int]:
    """Bytes after loading and running: in the model's tensors, added to the process by both, and at its peak."""
    import resource  # Windows has none, and only this needs it.

    processor, _ = source.processor(), source.skeleton()  # Their code and data are not the model's weights.
    start = psutil.Process().memory_info().rss
    model = source.model(device)
    workloads = _workloads(_task(model, processor), with_batch=False)[1]
    workloads.get("token", workloads["prompt"])[0](model)
    memory = {"weights": sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))}
    memory["resident"] = psutil.Process().memory_info().rss - start
    workloads["prompt"][0](model)
    memory["peak"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    if model.device.type != "cpu":
        memory["device_peak"] = torch.accelerator.max_memory_allocated(model.device)
    return memory


def _bytes_per_token(model: PreTrainedModel) -> int:
    """Every weight once, but for tables from which only a row is read."""
    head = getattr(model.get_output_embeddings(), "weight", None)
    tables = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)} - {id(head)}
    return sum(tensor.nbytes for tensor in saved_tensors(model).values() if id(tensor) not in tables)


def _bandwidth(device: str) -> float:
    """The best rate at which a sum reads more than any cache holds."""
    values = torch.ones(2**27, device=device)
    return values.nbytes / min(_seconds(lambda: nullcontext(values), torch.sum) for _ in range(5))
