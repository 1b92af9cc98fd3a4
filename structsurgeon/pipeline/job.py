"""What the stages of one conversion share."""

import functools
import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..checkpoint.folder import digest
from ..data.calibration import Calibration, prepare, tokens_for
from ..data.reading import Corpora
from ..data.tasks import IGNORED, Batch, Task, is_causal
from ..integrations.transformers import attention_implementation
from ..kernels.cpu.library import quantizes_activations
from ..kernels.linalg import fast_matmul
from ..measure.numbering import without_misnumbered_labels
from ..models.placement import Placement, evaluating, fused_activations
from ..models.replay import replayable_blocks
from ..recipes.recipe import Recipe
from ..solvers.statistics import Statistics
from ..surgery.plan import Plan
from ..surgery.runtime import Runtime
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
    runtime: Runtime | None = None


class Job(NamedTuple):
    model: PreTrainedModel  # the original, which no stage changes
    placement: Placement
    cache: Cache
    data: Calibration
    key: str  # a digest of the model, its task, the seed and the calibration data
    reconstructed: Sequence[str] = ()  # The blocks that can be run one at a time, in their order.

    def statistics(self, recipe: Recipe) -> Statistics:
        effort = recipe.resolved_effort
        kind = "weighted" if effort.weighted else effort.gradient_share if is_causal(self.model) else 1.0
        return Statistics(self.cache.reusable / f"statistics-{self.key}-{kind}", weighted=effort.weighted)

    def own_blocks(self, plan: Plan) -> list[str]:
        """The processes take blocks in turn."""
        index, count, _ = self.cache.processes
        return list(dict.fromkeys(target.block for target in plan.targets))[index::count]


def start_job(setup: Setup, recipe: Recipe, *, for_a_limit: bool) -> Job:
    """Make the batches. A model that cannot run on them, or changes as it runs, is refused now."""
    model, processor, encoder, corpora, cache, placement, _ = setup
    device, effort = placement.device and placement.device.type, recipe.resolved_effort
    choices = {"encoder": encoder, "for_a_limit": for_a_limit, "fitting": recipe.calibration_tokens != 0}
    choices |= {"sample_share": effort.sample_share, "fills_up": effort.fills_up}
    batches = functools.partial(prepare, model, processor, *corpora, tokens_for(model, effort), **choices)
    if recipe.insert:  # Nothing is fitted, so nothing is cached.
        with evaluating(model, placement):
            return Job(model, placement, cache, _checked(model, batches(fitting=False)), "")
    origin = digest(WORK_VERSION, recipe.seed, device, _model_digest(model))
    reconstructed: list[str] = []
    quick = is_causal(model)  # Other models write the references that they are measured against.
    with (
        evaluating(model, placement, quick=quick),
        fused_activations(model if quick else None),
        fast_matmul(exact=False),
        torch.no_grad(),
    ):
        data = batches(memoize=functools.partial(cache.memoized, origin))
        if data.task is not None and data.fitting is not None:
            first = functools.partial(data.task.run, model, data.fitting.batches[0])
            first()
            _settle_attention(model, data.task, data.fitting.batches)
            if effort.reconstructs and not (reconstructed := replayable_blocks(model, first)):
                logger.warning("This model's blocks cannot be trained one at a time, so --effort best only fits them.")
        data = _checked(model, data)
    fitted_on = data.task and data.fitting and batches_digest(data.task, data.fitting.batches)
    key = digest(origin, fitted_on, reconstructed, quantizes_activations())
    return Job(model, placement, cache, data, key, reconstructed)


def _settle_attention(model: PreTrainedModel, task: Task, batches: Sequence[Batch]) -> None:
    """A short input switches BigBird to full attention for good, which must not happen between two passes."""
    if getattr(model.config, "attention_type", None) == "block_sparse":
        task.run(model, min(batches, key=lambda batch: batch.inputs.get("input_ids", torch.empty(0)).shape[-1]))


def _checked(model: PreTrainedModel, data: Calibration) -> Calibration:
    if data.task is None or data.held_out is None:
        return data
    return data._replace(held_out=without_misnumbered_labels(model, data.task, data.held_out))


def _model_digest(model: PreTrainedModel) -> str:
    """Its structure and its unsaved buffers count too, since a model can be changed after it is built."""
    tensors = model.state_dict() | dict(model.named_buffers())
    configs = (model.config, getattr(model, "generation_config", None))
    described = [config.to_json_string() for config in configs if config is not None]
    structure = re.sub(r" at 0x\w+", "", repr(model))  # An address differs in each process.
    return digest(structure, described, attention_implementation(model.config), _tensors_digest(tensors))


def batches_digest(task: Task, batches: Sequence[Batch]) -> str:
    """Of all that decides what a model gets from the batches, and which outputs the task makes of its own."""
    media = (example.media for batch in batches for example in batch.media)
    files = [
        digest(Path(item).read_bytes() if isinstance(item, str) and Path(item).is_file() else item) for item in media
    ]
    texts = [example[:2] for batch in batches for example in batch.media]
    contents = [
        _tensors_digest({**inputs, "predicted": None if labels is None else labels != IGNORED, "marks": marks})
        for inputs, labels, _, _, marks in batches
    ]
    return digest(task.settings(batches), files, texts, contents, _tensors_digest(task.head.state_dict()))


def _tensors_digest(tensors: Mapping[str, Tensor | None]) -> str:
    given = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    described = [(name, tensor.shape, tensor.dtype) for name, tensor in given.items()]
    return digest(described, tensors=(tensor.contiguous() for tensor in given.values()))
