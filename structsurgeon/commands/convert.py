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

import torch
from accelerate import PartialState

from ..checkpoint.folder import CONVERTING, claimed, remove_if_empty
from ..checkpoint.save import save_checkpoint
from ..checkpoint.side_files import find_side_files, note_unused_tensors
from ..data.calibration import tokens_for
from ..data.reading import characters_for, read_inputs
from ..kernels import cpu
from ..models.placement import Placement, require_device
from ..models.sentence import open_encoder
from ..models.source import Source
from ..pipeline.cache import Cache, Processes
from ..pipeline.conversion import convert_model
from ..pipeline.job import Setup
from ..pipeline.search import Limit
from ..recipes.recipe import Recipe
from ..registry import RUNTIME_FORMATS
from ..report.schema import Report
from .inspect import inspect
from .runtimes import open_runtime

logger = logging.getLogger(__name__)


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
    size = int(inspect(source, recipe, like)["bytes"]["after"])
    fitted = sum(file.stat().st_size for file in out.glob(f"{CONVERTING}/fitted/*"))
    reusable, needed = None if cache is None else Path(cache), size + max(0, size - fitted)  # Blocks, then the whole.
    with ExitStack() as stack:
        processes, own_device = stack.enter_context(_launch(torch.device(device)))
        if not processes.process_index:
            stack.enter_context(claimed(out, overwrite, needed, source=source.name, cache=reusable))
        corpora = read_inputs(recipe, characters_for(tokens_for(source.skeleton(), recipe.resolved_effort)))
        if (processor := source.processor()) is None:
            logger.warning("%s has no tokenizer or processor, so the checkpoint will have none.", source)
        side_files = find_side_files(source, (out, cache, recipe.data, recipe.eval_data, like), add_files)
        folder = stack.enter_context(_work_folder(out, processes))
        model, leftovers = source.model_and_leftovers()
        work, placement = Cache(folder, reusable, processes), Placement(own_device, stream).suited_to(model)
        encoder = open_encoder(source) if any(corpora) else None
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
