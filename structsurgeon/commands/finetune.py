"""`structsurgeon finetune`: win back quality, and save the best state as a new checkpoint."""

import dataclasses
import functools
import logging
import shutil
import tempfile
from collections import namedtuple
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from accelerate.tracking import get_available_trackers
from torch import Tensor
from transformers import PreTrainedModel

from ..checkpoint.folder import TRAINING, claimed, digest
from ..checkpoint.save import report_to_extend, save_checkpoint
from ..checkpoint.side_files import SideFiles, find_side_files, model_to_save_again
from ..checkpoint.size import size_of
from ..data.calibration import SAMPLES, Split, divide, held_out_alone
from ..data.corpus import Example
from ..data.reading import characters_for, read_inputs
from ..data.tasks import WINDOW, Task, is_causal, task_for
from ..errors import UserError, require_choice
from ..kernels.linalg import fast_matmul
from ..measure.numbering import check_numbering
from ..measure.quality import quality_warnings
from ..measure.saved_dtype import settle_dtype
from ..models.convolutions import LoweredConvolution
from ..models.health import require_finite
from ..models.placement import fused_activations, recomputing, require_device
from ..models.sentence import open_encoder
from ..models.source import Source, require_alike
from ..nn.linear import StructuredLinear
from ..recipes.recipe import Inputs
from ..recipes.training import SAMPLED_TOKENS, Options
from ..registry import STUB
from ..report.schema import RUINED, Report
from ..training.heads import Heads
from ..training.loop import Loop
from ..training.methods import make_trainable
from ..training.objective import Objective
from ..training.state import STATE_VERSION, Position, read_position

logger = logging.getLogger(__name__)

_ExampleV1 = namedtuple("Example", "text label media messages")  # type: ignore[name-match]


class _Trained(NamedTuple):
    best: dict[str, Tensor]  # the parameters
    task: Task
    held_out: Split


def finetune(
    checkpoint: Source,
    inputs: Inputs,
    out: Path,
    options: Options,
    *,
    teacher: str | None = None,
    overwrite: bool = False,
    device: str | None = None,
    log_with: str | None = None,
    add_files: Sequence[str] = (),
) -> Report | None:
    """The report, or None in all processes but the main one."""
    checkpoint.require_no_adapter()
    report = report_to_extend(checkpoint)
    accelerator = _accelerator(options, device, log_with, out)
    per_step = options.batches_per_step or max(2, accelerator.num_processes)
    if per_step % accelerator.num_processes:
        raise UserError(f"--batches-per-step must be a multiple of the {accelerator.num_processes} processes.")
    if inputs.data is None and options.task_weight:
        raise UserError("--task-weight is the share of the loss on --data, which is not given.")
    if inputs.data is None and not (options.most_tokens or options.max_minutes):
        options = dataclasses.replace(options, max_tokens=SAMPLED_TOKENS)
    options, file = dataclasses.replace(options, batches_per_step=per_step), out / TRAINING / "state.safetensors"
    size = checkpoint.stored_bytes() or 0
    with claimed(out, overwrite, size, source=checkpoint.name) if accelerator.is_main_process else nullcontext():
        side_files = find_side_files(checkpoint, (out, inputs.data, inputs.eval_data), add_files)
        trained = _train(checkpoint, inputs, options, accelerator, file, report, teacher=teacher, overwrite=overwrite)
        if not accelerator.is_main_process:
            return None
        _save(checkpoint, options, trained, report, out, side_files)
        shutil.rmtree(file.parent, ignore_errors=True)
    return report


def _train(
    checkpoint: Source,
    inputs: Inputs,
    options: Options,
    accelerator: Accelerator,
    file: Path,
    report: Report,
    *,
    teacher: str | None,
    overwrite: bool,
) -> _Trained:
    """Goes on from the state in `file` if there is one. The run is recorded in the report."""
    saved = read_position(file)
    version = STATE_VERSION if saved is None else saved.version
    limit = characters_for(options.most_tokens if version > 1 else options.max_tokens)
    corpus, other = read_inputs(inputs, limit, only_start=version < 3)
    model, processor = checkpoint.model(), checkpoint.processor()
    if options.gradient_checkpointing and not model.supports_gradient_checkpointing:
        raise UserError(f"{type(model).__name__} does not support --gradient-checkpointing.")
    if corpus is None and (processor is None or not is_causal(model)):
        raise UserError(f"{type(model).__name__} cannot write text to train on. Pass --data.")
    task = task_for(model, processor, corpus or other, open_encoder(checkpoint))
    if version < 3:
        task.outdate()
    teacher_model = functools.cache(lambda: _load_teacher(checkpoint.original(teacher), model, accelerator.device))
    task.original = None if options.task_weight == 1 else teacher_model
    torch.manual_seed(options.seed)
    examples, held_out = divide(task, corpus, other) if corpus else (None, held_out_alone(task, other, teacher_model))
    if saved is None:
        check_numbering(model, task, held_out)
    can_score = held_out.batches[0].labels is not None
    first = examples[:1] if examples and can_score else []
    labelled = any(example.is_labelled for example in first) and task.batches(first, 1)[0].labels is not None
    weight = 0.5 * labelled if options.task_weight is None else options.task_weight
    if weight and not (labelled or task.predicts_tokens):
        raise UserError("--task-weight needs labels, in both the training data and the held-out data.")
    options = dataclasses.replace(options, task_weight=weight)
    original = None if weight == 1 else checkpoint.original(teacher)

    corpora = [each and [_portable(row) for row in each.rows] for each in (corpus, other)]
    run = digest(options, corpora, original, tensors=model.state_dict().values())
    if saved is not None and saved.run != run and not overwrite:
        raise UserError(f"{file.parent} is an unfinished run with other options or data. Pass --overwrite to drop it.")
    position = saved if saved is not None and saved.run == run else Position(run, version=version)
    if position.step:
        logger.warning("Resuming after step %d.", position.step)
    accelerator.wait_for_everyone()  # All have looked at the folder before one writes to it.
    accelerator.init_trackers("structsurgeon", {k: v for k, v in dataclasses.asdict(options).items() if v is not None})
    dtype = model.dtype
    student, guide = make_trainable(model, options), None if weight == 1 else teacher_model()
    objective = Objective(task, guide, weight, Heads.find(task, model, guide))
    loop = Loop(accelerator, student, objective, options, file, dtype)
    with (
        fast_matmul(exact=True),
        fused_activations(model, guide),
        recomputing(model) if options.gradient_checkpointing else nullcontext(),
    ):
        best = loop.run(position, examples, held_out)
    accelerator.end_training()
    _record(report, position, options, corpus.name if corpus else SAMPLES, held_out.name)
    return _Trained(best, task, held_out)


def _accelerator(options: Options, device: str | None, log_with: str | None, out: Path) -> Accelerator:
    if log_with is not None:
        require_choice("--log-with, of the installed trackers,", log_with, map(str, get_available_trackers()))
    if device is not None:
        require_device(device)
    accelerator = Accelerator(
        cpu=device == "cpu",
        mixed_precision=options.mixed_precision,
        log_with=log_with,
        project_dir=f"{out.resolve()}-logs",
        kwargs_handlers=[DistributedDataParallelKwargs(find_unused_parameters=True, broadcast_buffers=False)],
    )
    if device is not None and torch.empty(0, device=device).device != torch.empty(0, device=accelerator.device).device:
        raise UserError(f"Accelerate chose {accelerator.device}, not {device}. Select GPUs with CUDA_VISIBLE_DEVICES.")
    return accelerator


def _load_teacher(source: Source | None, student: PreTrainedModel, device: torch.device) -> PreTrainedModel:
    advice = "Pass --teacher MODEL, or --task-weight 1 to train without one."
    if source is None:
        raise UserError(f"The checkpoint does not name its original. {advice}")
    try:
        teacher = source.model()
    except UserError as error:
        raise UserError(f"The teacher cannot be loaded. {error} {advice}") from None
    require_alike(student, teacher)
    return (teacher.float() if device.type == "cpu" else teacher).requires_grad_(False).to(device)


def _portable(row: Example) -> tuple:
    """The row as the digest of a version 1 state has it. An archive is unpacked into another folder on each run."""
    media = Path(row.media).name if isinstance(row.media, str) else row.media
    is_later = row.other_texts or row.words
    return row._replace(media=media) if is_later else _ExampleV1(row.text, row.label, media, row.messages)


def _record(report: Report, position: Position, options: Options, data: str, held_out: str) -> None:
    """The report's quality becomes that of the trained model. What training has outdated goes."""
    start, best = position.evaluations[0], position.evaluations[position.best]
    quality: Any = {"metric": best["metric"], "data": held_out, "before": best["original"], "after": best["value"]}
    report["quality"] = best.get("quality") or quality | {name: best[name] for name in ("divergence", "agreement")}
    for evaluation in position.evaluations:  # A state of an earlier release has no intervals.
        evaluation.pop("quality", None)
    kept = [warning for warning in report.get("warnings", ()) if warning != RUINED or best["original"] is None]
    report |= {"samples": None, "warnings": [*kept, *quality_warnings(report["quality"])]}
    report.setdefault("training", []).append(
        {
            "options": dataclasses.asdict(options),
            "data": data,
            "steps": position.step,
            **{name: getattr(position, name) for name in ("tokens", "seconds", "evaluations")},
            "best_step": best["step"],
            "quality": {"metric": best["metric"], "before": start["value"], "after": best["value"]},
        }
    )


def _save(
    checkpoint: Source, options: Options, result: _Trained, report: Report, out: Path, side_files: SideFiles
) -> None:
    """The best parameters go into a fresh copy of the model, which no wrapper or hook has touched."""
    model = model_to_save_again(checkpoint, report)
    dtypes, dtype = {name: value.dtype for name, value in model.state_dict().items()}, model.dtype
    trained = make_trainable(model, options)
    trained.load_state_dict(result.best, strict=False)
    with tempfile.TemporaryDirectory() as adapter:
        if options.method == "lora":
            trained.save_pretrained(adapter, save_embedding_layers=False)
            Path(adapter, "README.md").unlink()  # PEFT's blank form.
            trained.merge_and_unload()
        for name, parameter in model.named_parameters():
            parameter.data = parameter.data.to(dtypes.get(name, dtype))
        for name, buffer in model.named_buffers():
            buffer.data = buffer.data.to(dtypes.get(name, buffer.dtype))
        require_finite(model, f"The trained model, in {dtype},")
        report["warnings"] += settle_dtype(model, result.task, result.held_out.first(WINDOW))
        if "layers" in report:
            _recount(report, model)
        lora = Path(adapter) if options.method == "lora" else None
        save_checkpoint(model, checkpoint.processor(), report, out, side_files, lora, stub=bool(checkpoint.fetch(STUB)))


def _recount(report: Report, model: PreTrainedModel) -> None:
    """A merged adapter adds parameters."""
    for entry in report["layers"]:
        layer = model.get_submodule(entry["name"])
        if isinstance(layer := layer.linear if isinstance(layer, LoweredConvolution) else layer, StructuredLinear):
            entry["values"], entry["bits"] = layer.weight_parameters, layer.bits
    report["targeted_values"]["after"] = sum(entry["values"] for entry in report["layers"])
    report["values"]["after"] = size_of(model).parameters
