"""Run a model on calibration batches, and record the statistics of the layers to be replaced."""

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from transformers import PreTrainedModel

from ..checkpoint.folder import digest, require_space, writing
from ..data.tasks import Batch, Outputs, Task, is_causal
from ..kernels.linalg import fast_matmul, panels_size
from ..models.placement import evaluating, fused_activations, recomputing
from ..models.precision import HALVES
from ..models.slots import EmbeddingSlot, Slot
from ..models.walk import find_slots
from ..progress import progress
from ..recipes.effort import Effort
from ..solvers.statistics import INPUT_SIDES, LOOKUP_SIDES, SIDES, Statistics
from ..surgery.lowering import observable
from ..surgery.plan import Plan
from .job import Job
from .observer import Observer, backpropagate
from .survey import AFTER, BEFORE, Survey, survey
from .sweeps import Part, Sweeps

_BEFORE_RECONSTRUCTION = 49152  # tokens, or half of them. Reconstruction goes through the rest too, in cheaper passes.
_WIDEST_FISHER = 4096  # of an MLP's inner side. On unseen tokens a wider G does no better than its diagonal.
_FEWEST_WITH_GRADIENTS, _FOR_EACH_CHANNEL = 12288, 5  # tokens, and those for each channel of the widest whole G

Pass = Callable[[], Outputs]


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
        tokens = max(_BEFORE_RECONSTRUCTION, fitting.tokens // 2) if job.reconstructed else fitting.tokens
        batches, is_narrow = fitting.first(tokens), model.dtype in HALVES
        returning = len(fitting.first(tokens_with_gradients(model, plan.recipe.resolved_effort, tokens)))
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
            needed = statistics_bytes(slots, reads) - sum(file.stat().st_size for file in statistics.folder.iterdir())
            require_space(statistics.folder, needed, "calibration (--cache moves it)")
            parts = _parts(statistics, absent, absent_blocks, found._replace(reads=reads))
            folder = job.cache.borders / statistics.folder.name
            if not (
                found.chain and parts and Sweeps(job, found.chain, passes, returning, *parts, folder, is_narrow).run()
            ):
                own = job.own_blocks(plan)
                own_slots = [slot for slot in absent if (slot.block or slot.name) in own]
                part = _part(statistics, own_slots, [each for each in absent_blocks if each in own], reads)
                _observe_whole(model, part, passes, returning)
    statistics.expect([*(slot.name for slot in slots), *blocks])
    job.cache.processes.wait_for_everyone()
    return statistics


def has_diagonal_fisher(slot: Slot) -> bool:
    return "mlp" in slot.patterns and len(slot.weight) > max(_WIDEST_FISHER, slot.weight.shape[1])


def tokens_with_gradients(model: PreTrainedModel, effort: Effort, tokens: int) -> int:
    """They take most of the work. In a causal model each is a prediction, so G needs fewer of them than H does."""
    slots = (slot for slot in find_slots(model, embeddings=False) if slot.block and not has_diagonal_fisher(slot))
    needed = max(_FEWEST_WITH_GRADIENTS, _FOR_EACH_CHANNEL * max((len(slot.weight) for slot in slots), default=0))
    return min(tokens, max(round(effort.gradient_share * tokens), needed)) if is_causal(model) else tokens


def statistics_bytes(slots: Sequence[Slot], reads: Mapping[str, str]) -> int:
    inputs = {reads.get(slot.name, slot.name): slot.weight.shape[1] for slot in slots}
    outputs = [slot.weight.shape[isinstance(slot, EmbeddingSlot)] for slot in slots if not has_diagonal_fisher(slot)]
    return 4 * sum(map(panels_size, (*inputs.values(), *outputs)))


def _passes(model: PreTrainedModel, task: Task, batches: Sequence[Batch], seed: int) -> list[Pass]:
    """Each has a seed of its own, so its random gradient is the same in any process and after any resume."""

    def run(at: int) -> Outputs:
        torch.manual_seed(int(digest(seed, at), 16))
        return task.run(model, batches[at])

    return [functools.partial(run, at) for at in range(len(batches))]


def _part(
    statistics: Statistics, slots: Sequence[Slot], blocks: Sequence[str], reads: Mapping[str, str], **options: Any
) -> Part:
    collecting = functools.partial(
        statistics.collecting,
        [*(slot.name for slot in slots), *blocks],
        {slot.name for slot in slots if isinstance(slot, EmbeddingSlot)},
        diagonal={slot.name for slot in slots if has_diagonal_fisher(slot)},
        reads=reads,
        **options,
    )
    return Part(Observer(statistics, slots, blocks, weighted=statistics.weighted), collecting)


def _parts(
    statistics: Statistics, slots: Sequence[Slot], blocks: Sequence[str], found: Survey
) -> tuple[dict[str, Part], dict[str, Part]] | None:
    """What each part of a chain lacks, forwards and backwards. An embedding is in the first part and in the last."""
    if found.chain is None or not {*blocks} <= {*found.chain.blocks}:
        return None
    early = () if statistics.weighted else INPUT_SIDES
    lacking = defaultdict[tuple[bool, str], list[tuple[Slot, Sequence[str]]]](list)
    for slot in slots:
        is_table, name = isinstance(slot, EmbeddingSlot), found.parts[slot.name]
        if is_table:
            turns = {(True, BEFORE): LOOKUP_SIDES, (True, AFTER): _all_but(LOOKUP_SIDES)}
        elif name in found.chain.blocks:
            turns = {(False, name): early, (True, name): _all_but(early)}
        else:
            turns = {(True, name): SIDES}
        for turn, sides in turns.items():
            if sides and not statistics.holds(slot.name, embedding=is_table, sides=sides):
                lacking[turn].append((slot, sides))
    parts: tuple[dict[str, Part], dict[str, Part]] = {}, {}
    for is_back, name in dict.fromkeys([*lacking, *((True, block) for block in blocks)]):
        own, own_blocks = lacking[is_back, name], [name] * (is_back and name in blocks)
        options = {"sides": {slot.name: sides for slot, sides in own}, "in_memory": True}
        parts[is_back][name] = _part(statistics, [slot for slot, _ in own], own_blocks, found.reads, **options)
    return parts


def _all_but(sides: Sequence[str]) -> tuple[str, ...]:
    return tuple(side for side in SIDES if side not in sides)


def _observe_whole(model: PreTrainedModel, part: Part, passes: Sequence[Pass], with_gradients: int) -> None:
    """The backward pass runs each block again, so that only one block's activations are in memory at a time."""
    observer = part.observer if part.observer.slots or part.observer.blocks else None
    with part.collecting(), recomputing(model):
        while observer is not None:
            with observer.attached(model), progress("Calibrating", len(passes)) as bar:
                for at, run in enumerate(passes):
                    with torch.set_grad_enabled(at < with_gradients):
                        observer.is_first_pass = True
                        outputs = run()
                        observer.is_first_pass = False
                        backpropagate(outputs)
                    del outputs
                    bar.update()
            observer = observer.for_the_missed()
