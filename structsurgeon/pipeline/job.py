"""What the stages of one conversion share."""

import functools
import itertools
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel

from ..checkpoint.folder import digest
from ..data.calibration import Calibration, prepare
from ..data.reading import Corpora
from ..data.tasks import Batch
from ..kernels.linalg import fast_matmul
from ..models.placement import Placement, evaluating
from ..models.replay import replayable_blocks
from ..recipes.recipe import Recipe
from ..solvers.statistics import Statistics
from ..surgery.plan import Plan
from .cache import WORK_VERSION, Cache

logger = logging.getLogger(__name__)


class Setup(NamedTuple):
    """What a conversion starts from."""

    model: PreTrainedModel
    processor: Any
    encoder: Any  # the SentenceTransformer around the model, if it has one
    corpora: Corpora
    cache: Cache
    placement: Placement


class Job(NamedTuple):
    model: PreTrainedModel  # the original, which no stage changes
    placement: Placement
    cache: Cache
    data: Calibration
    key: str  # a digest of the model, its task, the seed and the calibration data
    reconstructed: Sequence[str] = ()  # The blocks that can be run one at a time, in their order.

    def statistics(self, recipe: Recipe) -> Statistics:
        weighted = recipe.resolved_effort.weighted
        return Statistics(self.cache.reusable / f"statistics-{self.key}{'-weighted' * weighted}", weighted=weighted)

    def own_blocks(self, plan: Plan) -> list[str]:
        """The processes take blocks in turn."""
        index, count, _ = self.cache.processes
        return list(dict.fromkeys(target.block for target in plan.targets))[index::count]


def start_job(setup: Setup, recipe: Recipe, *, for_a_limit: bool) -> Job:
    """Make the batches. A model that cannot run on them, or changes as it runs, is refused now."""
    model, processor, encoder, corpora, cache, placement = setup
    device, effort = placement.device and placement.device.type, recipe.resolved_effort
    choices = {"encoder": encoder, "for_a_limit": for_a_limit, "sample_share": effort.sample_share}
    batches = functools.partial(prepare, model, processor, *corpora, effort.tokens, **choices)
    if recipe.insert:  # Nothing is fitted, so nothing is cached.
        with evaluating(model, placement):
            return Job(model, placement, cache, batches(fitting=False), "")
    origin = digest(
        WORK_VERSION, recipe.seed, device, model.config.to_json_string(), tensors=model.state_dict().values()
    )
    reconstructed: list[str] = []
    with evaluating(model, placement), fast_matmul(exact=False), torch.no_grad():
        data = batches(memoize=functools.partial(cache.memoized, origin))
        if data.task is not None and data.fitting is not None:
            first = functools.partial(data.task.run, model, data.fitting.batches[0])
            first()
            if effort.reconstructs and not (reconstructed := replayable_blocks(model, first)):
                logger.warning("This model's blocks cannot be trained one at a time, so --effort best only fits them.")
    task = data.task and digest(type(data.task).__name__, data.task.head, tensors=data.task.head.state_dict().values())
    key = digest(origin, task, data.fitting and batches_digest(data.fitting.batches))
    return Job(model, placement, cache, data, key, reconstructed)


def batches_digest(batches: Sequence[Batch]) -> str:
    media = (example.media for batch in batches for example in batch.media)
    files = [
        digest(Path(item).read_bytes() if isinstance(item, str) and Path(item).is_file() else item) for item in media
    ]
    texts = [example[:2] for batch in batches for example in batch.media]
    return digest(files, texts, tensors=itertools.chain.from_iterable(batch.inputs.values() for batch in batches))
