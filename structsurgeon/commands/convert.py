"""`structsurgeon convert`: from a model's name to a finished checkpoint folder."""

import datetime
import functools
import logging
import math
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil
import torch
from accelerate import PartialState

from ..checkpoint.folder import CONVERTING, claimed, remove_if_empty, require_space, writing
from ..checkpoint.save import save_checkpoint
from ..checkpoint.side_files import find_side_files, note_unused_tensors
from ..data.reading import characters_for, read_inputs
from ..errors import UserError
from ..kernels import cpu
from ..models.placement import Placement, require_device
from ..models.sentence import open_encoder
from ..models.source import Source
from ..pipeline.cache import Cache, Processes
from ..pipeline.conversion import convert_model
from ..pipeline.job import Setup
from ..pipeline.search import Limit
from ..progress import foreseen
from ..recipes.recipe import Recipe
from ..registry import RUNTIME_FORMATS
from ..report.schema import Forecast, Report
from ..report.screen import show_bytes
from .inspect import inspect
from .runtimes import open_runtime

logger = logging.getLogger(__name__)

_SURELY = 0.85  # of a forecast. With less room than that, a conversion is refused.


def default_folder(source: Source, recipe: Recipe) -> Path:
    kind = recipe.runtime if recipe.runtime in RUNTIME_FORMATS else recipe.mixer
    return Path(f"{source.base_name}-{kind}")


def convert_to_folder(
    source: Source,
    recipe: Recipe,
    out: Path,
    *,
    limit: Limit | None = None,
    overwrite: bool = False,
    device: str = "cpu",
    stream: bool = False,
    cache: str | None = None,
    add_files: Sequence[str] = (),
    like: str | None = None,
) -> Report | None:
    """The report, or None in all processes but the first. What can be refused is, before the weights are read."""
    require_device(device)
    cpu.instruction_set()  # If the kernels are missing, this says so before the long work.
    dry_run = inspect(source, recipe, like, device, stream)
    size, costs = int(dry_run["bytes"]["after"]), dry_run.get("forecast")
    fitted = sum(file.stat().st_size for file in out.glob(f"{CONVERTING}/fitted/*"))
    reusable, needed = None if cache is None else Path(cache), size + max(0, size - fitted)  # Blocks, then the whole.
    with ExitStack() as stack:
        processes, own_device = stack.enter_context(_launch(torch.device(device)))
        if not processes.process_index:
            stack.enter_context(claimed(out, overwrite, needed, source=source.name, cache=reusable))
        corpora = read_inputs(
            recipe, characters_for(max(recipe.resolved_effort.tokens, costs["tokens"] if costs else 0))
        )
        if (processor := source.processor()) is None:
            logger.warning("%s has no tokenizer or processor, so the checkpoint will have none.", source)
        elif costs and not processes.process_index:
            _require_room(costs, out, reusable)
        stack.enter_context(foreseen(costs["stages"] if costs and not limit else None))
        side_files = find_side_files(source, (out, cache, recipe.data, recipe.eval_data, like), add_files)
        folder = stack.enter_context(_work_folder(out, processes))
        model, leftovers = source.model_and_leftovers()
        work, placement = Cache(folder, reusable, processes), Placement(own_device, stream).suited_to(model)
        encoder = open_encoder(source)
        setup = Setup(model, processor, encoder, corpora, work, placement, open_runtime(source, model, recipe, like))
        if (report := convert_model(setup, recipe, limit)) is None:
            return None
        note_unused_tensors(report, model, leftovers)
        # Neither unused tensors in the original's files nor a wider dtype in memory may count as a saving.
        report["bytes"]["before"] = min(report["bytes"]["before"], source.stored_bytes() or math.inf)
        save = functools.partial(save_checkpoint, model) if setup.runtime is None else setup.runtime.save
        save(processor, report, out, side_files)
        shutil.rmtree(folder, ignore_errors=True)
        return report


def _require_room(costs: Forecast, out: Path, cache: Path | None) -> None:
    """What an earlier run has left may be the very work that is needed, so it counts as room."""
    if (memory := costs["working_memory"] or 0) * _SURELY > (free := _free_memory()):
        raise UserError(f"This conversion needs about {show_bytes(memory)} of memory, and {show_bytes(free)} is free.")
    there = sum(file.stat().st_size for file in (out / CONVERTING).rglob("*"))
    if cache is None:
        return require_space(out, round(_SURELY * costs["disk"]) - there, "the conversion (--cache moves most of it)")
    with writing(cache):
        cache.mkdir(parents=True, exist_ok=True)
    cached = sum(file.stat().st_size for file in cache.glob("statistics-*/*"))
    require_space(cache, round(_SURELY * costs["statistics"]) - cached, "calibration")
    elsewhere = min(cached, costs["statistics"]) if cache.stat().st_dev == out.stat().st_dev else costs["statistics"]
    require_space(out, round(_SURELY * costs["disk"]) - there - elsewhere, "the conversion")


def _free_memory() -> int:
    return psutil.virtual_memory().available + psutil.swap_memory().free


@contextmanager
def _launch(device: torch.device) -> Iterator[tuple[Processes, torch.device]]:
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield Processes(), device
        return
    state = PartialState(cpu=device.type == "cpu", timeout=datetime.timedelta(days=7))  # One may wait for hours.
    try:
        yield Processes(state.process_index, state.num_processes, state.wait_for_everyone), state.device
    finally:
        state.destroy_process_group()


@contextmanager
def _work_folder(out: Path, processes: Processes) -> Iterator[Path]:
    """After a failure it stays for the next try, unless no work is in it."""
    folder = out / CONVERTING
    processes.wait_for_everyone()  # None writes to `out` before the first has claimed it.
    try:
        yield folder
    except BaseException:
        for empty in (*folder.glob("*/"), folder):
            remove_if_empty(empty)
        raise
