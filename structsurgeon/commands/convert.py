"""`structsurgeon convert`: from a model's name to a finished checkpoint folder."""

import datetime
import logging
import math
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from accelerate import PartialState

from ..checkpoint.folder import CONVERTING, require_writable
from ..checkpoint.save import save_checkpoint
from ..data.reading import characters_for, read_inputs
from ..models.placement import Placement, require_device
from ..models.source import Source
from ..pipeline.cache import Cache, Processes
from ..pipeline.conversion import convert_model
from ..pipeline.search import Limit
from ..recipes.recipe import Recipe
from ..report.schema import Report
from .inspect import inspect

logger = logging.getLogger(__name__)


def default_folder(source: Source, recipe: Recipe) -> Path:
    return Path(f"{Path(source.name).resolve().name}-{recipe.mixer}")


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
) -> Report | None:
    """The report, or None in all processes but the first. What can be refused is, before the weights are read."""
    require_device(device)
    size = int(inspect(source, recipe)["bytes"]["after"])
    fitted = sum(file.stat().st_size for file in out.glob(f"{CONVERTING}/fitted/*"))
    require_writable(out, overwrite, size + max(0, size - fitted), source=source.name)  # The blocks, then the whole.
    corpora = read_inputs(recipe, characters_for(recipe.resolved_effort.tokens))
    if (processor := source.processor()) is None:
        logger.warning("%s has no tokenizer or processor, so the checkpoint will have none.", source)
    with _launch(torch.device(device)) as (processes, own_device), _work_folder(out, processes) as folder:
        work = Cache(folder, None if cache is None else Path(cache), processes)
        model, leftovers = source.model_and_leftovers()
        placement = Placement(own_device, stream).suited_to(model)
        if (report := convert_model(model, recipe, processor, corpora, work, placement, limit)) is None:
            return None
        if leftovers:
            report["warnings"].append(
                f"{type(model).__name__} does not use {len(leftovers)} of the original's tensors, such as "
                f"{leftovers[0]}, so the checkpoint leaves them out."
            )
        # Neither unused tensors in the original's files nor a wider dtype in memory may count as a saving.
        report["bytes"]["before"] = min(report["bytes"]["before"], source.stored_bytes() or math.inf)
        save_checkpoint(model, processor, report, out)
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
    folder, is_new = out / CONVERTING, not out.exists()
    processes.wait_for_everyone()  # All have looked at `out` before one writes to it.
    try:
        yield folder
    except BaseException:
        with suppress(OSError):
            for empty in (*folder.glob("*/"), folder, *[out] * is_new):
                empty.rmdir()
        raise
