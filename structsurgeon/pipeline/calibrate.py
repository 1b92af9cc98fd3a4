"""Run a model on calibration batches, and record the statistics of the layers to be replaced."""

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager

import torch
from transformers import PreTrainedModel

from ..checkpoint.folder import digest, require_space, writing
from ..data.tasks import Batch, Outputs, Task
from ..kernels.linalg import fast_matmul, panels_size
from ..models.placement import evaluating, fused_activations, recomputing
from ..models.precision import HALVES
from ..models.slots import EmbeddingSlot, Slot
from ..progress import progress
from ..solvers.statistics import LOOKUP_SIDES, SIDES, Statistics
from ..surgery.lowering import observable
from ..surgery.plan import Plan
from .job import Job
from .observer import Observer, backpropagate
from .survey import AFTER, BEFORE, Survey, survey
from .sweeps import Part, Sweeps

BEFORE_RECONSTRUCTION = 1 / 2  # of the tokens. Reconstruction goes through the rest too, in cheaper passes.
_FEWEST_BEFORE_RECONSTRUCTION = 49152
_WIDEST_FISHER = 4096  # of an MLP's inner side. On unseen tokens a wider G does no better than its diagonal.


def calibrate(job: Job, plan: Plan) -> Statistics:
    (task, fitting, _), statistics, model = job.data, job.statistics(plan.recipe), job.model
    if task is None or fitting is None:
        return statistics
    blocks = [*dict.fromkeys(target.block for target in plan.targets if target.block in job.reconstructed)]
    slots = [target.slot for target in plan.targets]
    absent = [slot for slot in slots if not statistics.holds(slot.name, embedding=isinstance(slot, EmbeddingSlot))]
    absent_blocks = [block for block in blocks if not statistics.holds(block)]
    job.cache.processes.wait_for_everyone()  # All have then found the same to be absent.
    if absent or absent_blocks:
        tokens = max(_FEWEST_BEFORE_RECONSTRUCTION, round(BEFORE_RECONSTRUCTION * fitting.tokens))
        batches, is_narrow = fitting.first(tokens) if job.reconstructed else fitting.batches, model.dtype in HALVES
        with (
            writing(statistics.folder),
            evaluating(model, job.placement, quick=True),
            fast_matmul(exact=False),
            observable(model, absent),
            fused_activations(model),
        ):
            statistics.folder.mkdir(parents=True, exist_ok=True)
            passes = _passes(model, task, batches, plan.recipe.seed)
            found = survey(model, absent, passes[0])
            reads = {} if statistics.weighted else found.reads  # Each layer's own gradients weigh its inputs.
            require_space(statistics.folder, statistics_bytes(absent, reads), "calibration (--cache moves it)")
            parts = _parts(statistics, absent, absent_blocks, found._replace(reads=reads))
            folder = job.cache.borders / statistics.folder.name
            if not (found.chain and parts and Sweeps(job, found.chain, passes, parts, folder, is_narrow).run()):
                own = job.own_blocks(plan)
                own_slots = [slot for slot in absent if (slot.block or slot.name) in own]
                _observe(model, own_slots, passes, statistics, [each for each in absent_blocks if each in own], reads)
    statistics.expect([*(slot.name for slot in slots), *blocks])
    job.cache.processes.wait_for_everyone()
    return statistics


def observe(
    model: PreTrainedModel, slots: Sequence[Slot], task: Task, batches: list[Batch], statistics: Statistics
) -> None:
    """The statistics of any slots, by passes through the whole model."""
    statistics.folder.mkdir(parents=True, exist_ok=True)
    with observable(model, slots), fused_activations(model):
        _observe(model, slots, _passes(model, task, batches, 0), statistics, (), {})


def has_diagonal_fisher(slot: Slot) -> bool:
    return "mlp" in slot.patterns and len(slot.weight) > max(_WIDEST_FISHER, slot.weight.shape[1])


def statistics_bytes(slots: Sequence[Slot], reads: Mapping[str, str]) -> int:
    inputs = {reads.get(slot.name, slot.name): slot.weight.shape[1] for slot in slots}
    outputs = [slot.weight.shape[isinstance(slot, EmbeddingSlot)] for slot in slots if not has_diagonal_fisher(slot)]
    return 4 * sum(map(panels_size, (*inputs.values(), *outputs)))


def _passes(model: PreTrainedModel, task: Task, batches: Sequence[Batch], seed: int) -> list[Callable[[], Outputs]]:
    """Each has a seed of its own, so its random gradient is the same in any process and after any resume."""

    def run(at: int) -> Outputs:
        torch.manual_seed(int(digest(seed, at), 16))
        return task.run(model, batches[at])

    return [functools.partial(run, at) for at in range(len(batches))]


def _collecting(
    statistics: Statistics, slots: Sequence[Slot], blocks: Sequence[str], reads: Mapping[str, str]
) -> Callable[..., AbstractContextManager[None]]:
    return functools.partial(
        statistics.collecting,
        [*(slot.name for slot in slots), *blocks],
        {slot.name for slot in slots if isinstance(slot, EmbeddingSlot)},
        diagonal={slot.name for slot in slots if has_diagonal_fisher(slot)},
        reads=reads,
    )


def _parts(statistics: Statistics, slots: Sequence[Slot], blocks: Sequence[str], found: Survey) -> dict[str, Part]:
    """What each part of a chain lacks. An embedding is looked up before the blocks, and is a head after them."""
    if found.chain is None or not {*blocks} <= {*found.chain.blocks}:
        return {}
    parts, tables = {}, [slot for slot in slots if isinstance(slot, EmbeddingSlot)]
    uses = {BEFORE: LOOKUP_SIDES, AFTER: tuple(side for side in SIDES if side not in LOOKUP_SIDES)}
    for name in (BEFORE, *found.chain.blocks, AFTER):
        own = [slot for slot in slots if not isinstance(slot, EmbeddingSlot) and found.parts[slot.name] == name]
        if sides := uses.get(name, ()):
            own += [slot for slot in tables if not statistics.holds(slot.name, embedding=True, sides=sides)]
        if (own_blocks := [name] * (name in blocks)) or own:
            collecting = _collecting(statistics, own, own_blocks, found.reads)
            observer = Observer(statistics, own, own_blocks, weighted=statistics.weighted)
            parts[name] = Part(observer, functools.partial(collecting, embedding_sides=sides, in_memory=True))
    return parts


def _observe(
    model: PreTrainedModel,
    slots: Sequence[Slot],
    passes: Sequence[Callable[[], Outputs]],
    statistics: Statistics,
    blocks: Sequence[str],
    reads: Mapping[str, str],
) -> None:
    """The backward pass runs each block again, so that only one block's activations are in memory at a time."""
    observer = Observer(statistics, slots, blocks, weighted=statistics.weighted) if slots or blocks else None
    with _collecting(statistics, slots, blocks, reads)(), recomputing(model):
        while observer is not None:
            with observer.attached(model), progress("Calibrating", len(passes)) as bar:
                for run in passes:
                    observer.is_first_pass = True
                    outputs = run()
                    observer.is_first_pass = False
                    backpropagate(outputs)
                    del outputs
                    bar.update()
            observer = observer.for_the_missed()
