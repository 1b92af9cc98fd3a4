"""One block of the original and of the converted model, side by side, each on the inputs that its model gives it."""

import copy
import functools
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from ..models.placement import fused_activations
from ..models.replay import Call, Replay, off_heap
from ..models.slots import EXPERTS, Projection
from ..models.walk import hidden_states, is_norm, own_norms
from ..nn.linear import StructuredLinear
from ..solvers.descent import block_loss, descend
from ..solvers.drift import Correction, Drift
from ..solvers.statistics import Statistics
from ..surgery.plan import Target
from ..surgery.swap import swap, swapped
from .job import Job
from .measure import ready_to_run

_OUTPUT = ""  # The block's own name, within itself.


class BlockPair:
    """Takes the original and the converted model through the blocks together."""

    def __init__(self, job: Job, statistics: Statistics, outside: Mapping[str, nn.Module]) -> None:
        """`outside` are the replacements that lie in no block, such as embeddings."""
        task, fitting, _ = job.data
        assert task is not None and fitting is not None
        passes = [functools.partial(task.run, job.model, batch) for batch in fitting.batches]
        self.original, self.converted = (Replay(job.model, job.reconstructed, passes) for _ in range(2))
        self.job = job._replace(placement=job.placement._replace(stream=True))  # No block runs in its place.
        self.statistics, self.outside = statistics, outside

    def enter(self, name: str) -> None:
        """Go on to this block. The teacher and the student are float32 copies of it."""
        with ready_to_run(self.job, self.outside):
            self.given = self.original.calls(name)
            with swapped(self.job.model, self.outside):
                self.calls = self.converted.calls(name)
        block = self.job.model.get_submodule(name)
        self.name, self.wanted = name, list[Any]()
        self.device = self.job.placement.device or next(block.parameters()).device
        self.teacher = copy.deepcopy(block).to(self.device, torch.float32).eval().requires_grad_(False)
        self.student = copy.deepcopy(self.teacher)

    def put(self, target: Target, layer: StructuredLinear) -> StructuredLinear:
        """Returns the copy that now stands in the student."""
        layer = copy.deepcopy(layer).to(self.device, torch.float32).requires_grad_(False)
        swap(self.student, {self._within(name): each for name, each in target.slot.replacements(layer).items()})
        return layer

    def last_of(self, targets: Sequence[Target]) -> Target | None:
        """The projection that runs last, of those that run once and on every token."""
        plain = {
            self._within(target.slot.name): target
            for target in targets
            if isinstance(target.slot, Projection) and EXPERTS not in target.slot.patterns
        }
        seen = _trace(self.teacher, self.given[0], [*plain])
        return next((plain[name] for name in reversed(seen) if name in plain and len(seen[name]) == 1), None)

    def correction(self, last: Target) -> Correction:
        """What that projection, still dense in the student, must add for the block to give the original's outputs."""
        layer, drift = self._within(last.slot.name), None
        point, self.wanted = self._sum_after(layer), []  # The teacher's outputs are kept, to save a pass.
        with fused_activations(self.teacher, self.student):
            for given, call in zip(self.given, self.calls, strict=True):
                theirs, ours = _trace(self.teacher, given, [point[0]]), _trace(self.student, call, [layer, point[0]])
                self.wanted.append(off_heap(theirs[_OUTPUT][0][2]))
                x, lacking = ours[layer][0][0].flatten(0, -2), _at(theirs, point) - _at(ours, point)
                if drift is None:
                    drift = Drift(x, lacking)
                else:
                    drift.add(x, lacking)
        assert drift is not None
        return drift.correction(has_bias=last.slot.bias is not None)

    def train(self, layers: Mapping[StructuredLinear, torch.dtype]) -> dict[str, Tensor]:
        """The layers in place, with the block's norms. Returns the norms' tensors by their names in the model."""
        wanted, model = self._wanted(), self.job.model
        like = _hidden(wanted[0])
        fisher = self.statistics.moments(self.name, like.shape[-1:] * 2).fisher(like)
        norms = {
            self._within(name): next(model.get_submodule(name).parameters()).dtype
            for name in own_norms(model)
            if name.startswith(f"{self.name}.")
        }

        def loss(at: int) -> Tensor:
            return block_loss(_hidden(self.calls[at].to(self.student)), _hidden(wanted[at]), fisher)

        parts = {**layers, **{self.student.get_submodule(name): dtype for name, dtype in norms.items()}}
        with fused_activations(self.student):
            if not descend(parts, loss, len(self.calls)):
                return {}
        return {
            f"{self.name}.{name}.{key}": value.detach().to("cpu", dtype, copy=True)
            for name, dtype in norms.items()
            for key, value in self.student.get_submodule(name).named_parameters()
        }

    def leave(self, norms: Mapping[str, Tensor]) -> None:
        """The student holds the finished layers by now."""
        self.student.load_state_dict({self._within(name): value for name, value in norms.items()}, strict=False)
        self.original.advance(self.name, self.given, self._wanted())
        self.given, self.wanted = [], []
        with fused_activations(self.student):
            self.converted.advance(self.name, self.calls, (call.to(self.student) for call in self.calls))
        self.calls = []

    def _wanted(self) -> list[Any]:
        with fused_activations(self.teacher):
            self.wanted = self.wanted or [off_heap(call.to(self.teacher)) for call in self.given]
        return self.wanted

    def _sum_after(self, layer: str) -> tuple[str, int]:
        """The furthest tensor that the layer's output is simply added into, as a module and 0 or 1 for its two ends.

        That is the block's output, or in a post-norm block the input of the last norm. Else it is the output itself.
        """
        norms = [name for name, module in self.teacher.named_modules() if is_norm(module)]
        plain = _trace(self.teacher, self.given[0], [layer, *norms])
        module, nudge = self.teacher.get_submodule(layer), torch.randn_like(plain[layer][0][1])
        nudge *= plain[layer][0][1].std() + 1
        with module.register_forward_hook(lambda _, args, output: output + nudge):
            nudged = _trace(self.teacher, self.given[0], norms)
        nudge = nudge.flatten(0, -2)
        for point in ((_OUTPUT, 1), *((name, 0) for name in reversed(plain) if name in norms)):
            change = _at(nudged, point) - _at(plain, point)
            if change.shape == nudge.shape and (change - nudge).norm() < 1e-2 * nudge.norm():
                return point
        return layer, 1

    def _within(self, name: str) -> str:
        return name.removeprefix(f"{self.name}.")


Trace = dict[str, list[tuple[Tensor, Tensor, Any]]]
"""For modules in the order in which they ran, each call's first input, its first output, and all that it gave."""


def _trace(block: nn.Module, call: Call, names: Sequence[str]) -> Trace:
    seen: Trace = {}

    def note(name: str, module: nn.Module, args: tuple, kwargs: dict[str, Any], output: Any) -> None:
        x, y = (*args, *kwargs.values())[0], output[0] if isinstance(output, tuple | list) else output
        seen.setdefault(name, []).append((x, y, output) if name == _OUTPUT else (x.clone(), y.clone(), None))

    with ExitStack() as hooks:
        for name in dict.fromkeys([*names, _OUTPUT]):
            hook = functools.partial(note, name)
            hooks.enter_context(block.get_submodule(name).register_forward_hook(hook, with_kwargs=True))
        call.to(block)
    return seen


def _at(trace: Trace, point: tuple[str, int]) -> Tensor:
    return trace[point[0]][-1][point[1]].flatten(0, -2)


def _hidden(output: Any) -> Tensor:
    hidden = hidden_states(output)
    assert hidden is not None
    return hidden
