"""Each target's estimated errors at the sizes that it can take. A block's are one file, which serves any budget."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from ..checkpoint.folder import digest
from ..kernels.linalg import fast_matmul
from ..progress import progress
from ..solvers.statistics import Statistics
from ..surgery.plan import Plan, Target
from .job import Job
from .problems import Posed, Problems, work_of


def estimates(
    job: Job,
    plan: Plan,
    statistics: Statistics,
    targets: Sequence[Target],
    key_of: Callable[[Target], Any],
    estimate: Callable[[Target, Posed], Sequence[Tensor]],
) -> dict[str, list[Tensor]]:
    """`key_of` gives all that a target's estimate depends on, beside its problem."""
    cache, problems, wanted = job.cache, Problems(job, plan, statistics), {target.slot.name for target in targets}
    blocks = {target.block: plan.within(target.block) for target in targets}
    keys = {block: [(t.slot.name, t.slot.name in wanted, key_of(t)) for t in own] for block, own in blocks.items()}
    files = {block: statistics.folder / f"estimates-{digest(key)}.safetensors" for block, key in keys.items()}
    left = [block for block in job.own_blocks(plan) if block in files and not files[block].exists()]
    work = sum(work_of(target) for target in targets if target.block in left)
    with progress("Allocating" if left else None, work) as bar, fast_matmul(exact=False):
        for block in left:
            tensors = dict[str, Tensor]()
            for target in (target for target in blocks[block] if target.slot.name in wanted):
                found = estimate(target, problems.of(target))
                tensors |= {f"{target.slot.name} {at}": each.clone() for at, each in enumerate(found)}
                bar.update(work_of(target))
            cache.write(files[block], tensors)
    cache.processes.wait_for_everyone()
    stored = {name: tensor for file in files.values() for name, tensor in cache.read(file)[0].items()}
    by_target: dict[str, list[Tensor]] = {name: [] for name in wanted}
    for name in sorted(stored):
        by_target[name.rpartition(" ")[0]].append(stored[name].clone())
    return by_target
