"""`structsurgeon bench`: the speed and memory of a converted model, or of its ONNX export, against the original's."""

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from typing import Any

import psutil
import torch
from torch import nn
from transformers import PreTrainedModel

from ..checkpoint.size import saved_tensors
from ..data.corpus import AUDIO, IMAGE, Corpus
from ..data.tasks import Task, is_causal, task_for
from ..errors import UserError
from ..export.onnx.opening import export_report, opener
from ..integrations.transformers import compiles_whole
from ..measure.scores import as_is
from ..measure.timing import compare_speed, seconds, workloads_for
from ..models.placement import require_device
from ..models.source import Source, require_alike
from ..runtime.forward import why_not_fused


def bench(
    checkpoint: Source, against: str | None = None, device: str = "cpu", *, compiled: bool = False
) -> dict[str, Any]:
    require_device(device)
    export, open_converted = export_report(checkpoint), opener(checkpoint, device)
    if export and compiled:
        raise UserError("An ONNX file is timed in ONNX Runtime. Leave out --compile.")
    if (source := checkpoint.original(against, export)) is None:
        raise UserError(f"{checkpoint} does not name an original. Pass --against MODEL.")
    skeletons = [each.skeleton() for each in (checkpoint, source)]
    require_alike(*skeletons)
    if compiled and not (is_causal(skeletons[0]) and compiles_whole(skeletons[0])):
        raise UserError(
            f"--compile times generation with a static cache, which {type(skeletons[0]).__name__} does not support."
        )
    # Each in a fresh process, and before this one grows, since a child starts from its parent's peak.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        before, after = pool.map(_memory, (source, checkpoint), [device] * 2)
    original, converted = _as_exported(source.model(device), export), open_converted()
    for parameter in (*original.parameters(), *(() if export else converted.parameters())):
        # Some files, GPT-2's among them, map their weights unaligned, which would slow the original unfairly.
        parameter.data = parameter.data.clone()
    task = _task(original if export else converted, checkpoint.processor())
    speed = compare_speed(as_is(original), as_is(converted), task, rounds=9, batch=True, compiled=compiled)
    limit = None
    if "token" in speed and not export:
        read = {"before": _bytes_per_token(original), "after": _bytes_per_token(converted)}
        limit = {"bytes": read, "bytes_per_second": _bandwidth(device)}
    memory = {name: {"before": before[name], "after": after[name]} for name in before}
    why_plain = None if export else why_not_fused(converted, so_far=True)
    path = {"path": "onnx" if export else "plain" if why_plain else "fused", "why_plain": why_plain}
    figures = {"speed": speed, "memory": memory, "limit": limit}
    return {"checkpoint": checkpoint.name, "against": source.name, **figures, **path}


def _as_exported(model: PreTrainedModel, export: Any) -> PreTrainedModel:
    """The graph of an embedding model leaves out any head."""
    return model.base_model if export and "last_hidden_state" in export["onnx"]["outputs"] else model


def _task(model: PreTrainedModel, processor: Any) -> Task:
    media = {"input_ids": None, "input_features": AUDIO, "input_values": AUDIO}.get(model.main_input_name, IMAGE)
    return task_for(model, processor, Corpus("", [], media))


@torch.no_grad()
def _memory(source: Source, device: str) -> dict[str, int]:
    """Bytes after loading and running: in the model's tensors, added to the process by both, and at its peak."""
    # Their code and data are not the model's weights.
    skeleton = _as_exported(source.skeleton(), export_report(source))
    task, open_model = _task(skeleton, source.processor()), opener(source, device)
    start = psutil.Process().memory_info().rss
    model = open_model()
    workloads = workloads_for(task, with_batch=False)[1]
    workloads.get("token", workloads["prompt"])[0](model)
    tensors = (*model.parameters(), *model.buffers()) if isinstance(model, nn.Module) else None
    memory = {"weights": model.stored_bytes if tensors is None else sum(tensor.nbytes for tensor in tensors)}
    memory["resident"] = psutil.Process().memory_info().rss - start
    workloads["prompt"][0](model)
    memory["peak"] = _peak_bytes()
    if model.device.type != "cpu":
        memory["device_peak"] = torch.accelerator.max_memory_allocated(model.device)
    return memory


def _peak_bytes() -> int:
    if sys.platform == "win32":  # It has no `resource`.
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _bytes_per_token(model: PreTrainedModel) -> int:
    """Every weight once, but for embeddings from which only a row is read."""
    head = model.get_output_embeddings()
    whole = () if head is None else getattr(head, "table", head).state_dict(keep_vars=True).values()
    embeddings = (module for module in model.modules() if isinstance(module, nn.Embedding))
    looked_up = {tensor for module in embeddings for tensor in module.state_dict(keep_vars=True).values()} - {*whole}
    return sum(tensor.nbytes for tensor in saved_tensors(model).values() if tensor not in looked_up)


def _bandwidth(device: str) -> float:
    """The best rate at which a sum reads more than any cache holds."""
    values = torch.ones(2**27, device=device)
    return values.nbytes / min(seconds(lambda: nullcontext(values), torch.sum) for _ in range(5))
