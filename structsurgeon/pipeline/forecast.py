"""A conversion's time, memory and disk, from the model's shapes and this machine's speeds.

Multiply-adds are counted. The rest is in units of one activation function's time, by factors from profiles.
"""

import dataclasses
import math
from collections.abc import Sequence

from transformers import PreTrainedModel

from ..data.calibration import HELD_OUT_TOKENS, tokens_for
from ..data.sampling import SAMPLE_LENGTH, cache_bytes, sequences_at_once
from ..data.tasks import WINDOW, is_causal
from ..kernels import cpu
from ..kernels.cpu import dense
from ..kernels.linalg import panels_size
from ..measure.machine import encoding_seconds, speeds
from ..models.placement import Placement
from ..models.precision import HALVES
from ..models.slots import EXPERTS, EmbeddingSlot, Projection, Slot
from ..models.walk import ATTENTION_OUTPUT, find_slots
from ..report.schema import Forecast
from ..solvers.statistics import MOST_IN_MEMORY
from ..surgery.plan import Plan
from .calibrate import has_diagonal_fisher, statistics_bytes, tokens_with_gradients
from .sweeps import border_bytes

_LIBRARIES = 600e6  # bytes that Python, torch and transformers take
_EXPERT_MATRICES = 8  # that a token meets in a block
_START = 15.0  # seconds to import them, and to read, check and save a model


def forecast(model: PreTrainedModel, plan: Plan, size: int, placement: Placement) -> Forecast:
    """`size` is the result's. The time is known for a causal model that a CPU quantizes without reconstruction."""
    on_cpu, effort = placement.device is None or placement.device.type == "cpu", plan.recipe.resolved_effort
    work = _Work(model, plan, size, on_cpu and placement.suited_to(model).stream)
    is_plain = all(isinstance(slot, Projection) for slot in work.layers) and is_causal(model)
    is_timed = on_cpu and is_plain and plan.recipe.quantizes and not effort.reconstructs and cpu.instruction_set()
    stages, working = work.seconds() if is_timed else None, work.memory() if on_cpu else None
    return Forecast(
        tokens=work.tokens,
        seconds=round(_START + sum(stages.values())) if stages else None,
        stages=stages,
        memory=working and working + sum(each.nbytes for each in model.parameters()),
        working_memory=working,
        disk=max(work.statistics + 2 * size, work.hessians + work.borders),
        statistics=work.statistics,
    )


@dataclasses.dataclass
class _Work:
    model: PreTrainedModel
    plan: Plan
    size: int
    streams: bool

    def __post_init__(self) -> None:
        model, recipe, effort = self.model, self.plan.recipe, self.plan.recipe.resolved_effort
        self.slots = [target.slot for target in self.plan.targets]
        self.layers = [slot for slot in find_slots(model, embeddings=False) if slot.block]  # converted or not
        self.depth = len({slot.block for slot in self.layers}) or 1
        self.width = min((slot.weight.shape[1] for slot in self.layers[:1]), default=0)
        head = model.get_output_embeddings() if is_causal(model) else None
        heads = [each for each in head.parameters() if each.ndim == 2] if head else []
        self.classes, self.head = sum(map(len, heads)), sum(each.numel() for each in heads)
        self.tokens = 0 if recipe.calibration_tokens == 0 else tokens_for(model, effort)
        self.returning = tokens_with_gradients(model, effort, self.tokens)
        self.held_out = HELD_OUT_TOKENS
        own = self.tokens * effort.sample_share if recipe.data else self.tokens + self.held_out * (not recipe.eval_data)
        self.sequences = math.ceil(own / SAMPLE_LENGTH) if is_causal(model) else 0
        self.groups = math.ceil(self.sequences / sequences_at_once(model))
        reads = {} if effort.weighted else {slot.name: _likely_input(slot) for slot in self.slots}
        self.inputs = [*{reads.get(slot.name, slot.name): slot.weight.shape[1] for slot in self.slots}.values()]
        self.hessians = 4 * sum(map(panels_size, self.inputs)) * bool(self.tokens)
        self.statistics = statistics_bytes(self.slots, reads) * bool(self.tokens)
        self.borders = ((self.depth + 1) * self.returning + self.tokens) * self.width * border_bytes(model.dtype)
        self.dense, experts = _weights(self.layers), [len(s.weight) for s in self.layers if EXPERTS in s.patterns]
        active = min(sum(experts), _EXPERT_MATRICES * self.depth * max(experts, default=0))
        self.channels = sum(len(slot.weight) for slot in self.layers) - sum(experts) + active
        self.projections = [slot for slot in self.slots if not isinstance(slot, EmbeddingSlot)]
        self.outputs = [len(slot.weight) for slot in self.projections if not has_diagonal_fisher(slot)]
        self.attention = 1.8 * WINDOW * self.width * self.depth  # multiply-adds for each token
        self.is_trellis = self.plan.runtime is None and recipe.core == "trellis"

    def seconds(self) -> dict[str, float]:
        stages = self._sampling, self._calibrating, self._allocating, self._fitting, self._measuring
        labels = "Sampling", "Calibrating", "Allocating", "Fitting", "Measuring"
        return {label: round(stage(*speeds()), 1) for label, stage in zip(labels, stages, strict=True)}

    def _sampling(self, quick: float, plain: float, value: float) -> float:
        widening = 2 * self.dense * (self.streams and self.model.dtype in HALVES and not dense.is_faster())
        step = (0.4 * (self.dense + self.head) + widening + 1e6 * self.depth) * value
        attending = SAMPLE_LENGTH * cache_bytes(self.model) / 24
        token = (self.dense + self.head) * quick + (attending + 8 * self.classes) * value
        return SAMPLE_LENGTH * (self.groups * step + self.sequences * token)

    def _calibrating(self, quick: float, plain: float, value: float) -> float:
        forwards = self.dense * quick + self.attention * plain + 4 * self.channels * value
        backwards = (self.dense + 2 * self.head + sum(map(panels_size, self.outputs))) * quick
        backwards += forwards + 2.5 * self.attention * plain + 12 * (self.channels + self.classes) * value
        sums = self.tokens * self.hessians / 4 * quick + 3 * self.statistics * value
        return (self.tokens + 2 * WINDOW) * forwards + self.returning * backwards + sums

    def _allocating(self, quick: float, plain: float, value: float) -> float:
        hessians = sum(width**3 / 6 * plain + 40 * width**2 * value for width in self.inputs)
        fishers = sum(width**3 / 3 * quick + 20 * width**2 * value for width in self.outputs)
        return hessians + fishers + 20 * _weights(self.slots) * value

    def _fitting(self, quick: float, plain: float, value: float) -> float:
        weights, bits = _weights(self.slots), round(16 * self.size / (self.dense + self.head)) / 2
        rounding = weights * (160 * value + (encoding_seconds(bits) if self.is_trellis else 80 * value))
        shapes = (slot.weight.shape for slot in self.slots)
        products = sum(rows * columns * (columns + rows * (rows in self.outputs)) for rows, columns in shapes)
        ablated = (weights - _weights(self.projections) + self.dense / self.depth) * self.is_trellis
        return 1.2 * self._allocating(quick, plain, value) + rounding + 2.7 * products * quick + 250 * ablated * value

    def _measuring(self, quick: float, plain: float, value: float) -> float:
        weights, ours = self.dense + self.head, 0.65 * quick if self.is_trellis else plain
        token = weights * (plain + ours) + 2 * self.attention * plain + (25 * self.classes + 8 * self.channels) * value
        as_saved, timed = WINDOW * (self.model.dtype in HALVES), 1.5 * WINDOW * (not self.streams)
        return (self.held_out + as_saved + timed) * token + 40 * weights * value * (self.plan.runtime is None)

    def memory(self) -> int:
        """Beside the original's weights, which are mapped from their files."""
        narrow = sum(each.numel() for each in self.model.parameters() if each.itemsize < 4)
        block, outside, logits = 4 * self.dense / self.depth, 4 * max(0, narrow - self.dense), 4 * WINDOW * self.classes
        outside = outside if self.streams else 4 * narrow
        sampling = outside + math.ceil(self.sequences / (self.groups or 1)) * SAMPLE_LENGTH * cache_bytes(self.model)
        in_a_block = (
            block * self.streams
            + 16 * WINDOW * self.channels / self.depth
            + min(self.statistics / self.depth, MOST_IN_MEMORY)
        )
        fitting = max(24 * slot.weight.numel() + 28 * _widest_factor(slot) ** 2 for slot in self.slots)
        measuring = outside + block * self.streams + self.size + 4 * logits
        return round(_LIBRARIES + max(sampling, outside + max(3 * logits, in_a_block), fitting, measuring))


def _weights(slots: Sequence[Slot]) -> int:
    return sum(slot.weight.numel() for slot in slots)


def _widest_factor(slot: Slot) -> int:
    is_diagonal = isinstance(slot, EmbeddingSlot) or has_diagonal_fisher(slot)
    return slot.weight.shape[1] if is_diagonal else max(slot.weight.shape)


def _likely_input(slot: Slot) -> str:
    """A module's projections from one width mostly read one tensor. Only a pass can tell for sure."""
    if not isinstance(slot, Projection) or slot.block is None or ATTENTION_OUTPUT in slot.patterns:
        return slot.name
    return f"{slot.name.rpartition('.')[0]} {slot.weight.shape[1]}"
