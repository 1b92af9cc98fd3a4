"""Hooks that add what passes through layers to their statistics, and the gradient that starts a backward pass."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..data.tasks import Outputs
from ..errors import UserError
from ..models.lookups import watching
from ..models.slots import EmbeddingSlot, Slot
from ..models.walk import hidden_states
from ..solvers.statistics import Statistics


class Observer:
    """Of some slots, and of the gradients at the outputs of `blocks`."""

    def __init__(
        self, statistics: Statistics, slots: Sequence[Slot], blocks: Sequence[str] = (), *, weighted: bool = False
    ) -> None:
        self.statistics, self.slots, self.blocks, self.weighted = statistics, slots, blocks, weighted
        self.is_first_pass = True  # and not a block's second, which gradient checkpointing makes
        self._awaited, self._received = set[str](), set[str]()
        self._anchor = torch.zeros((), requires_grad=True)  # The weights are frozen, so the backward pass runs to this.

    @contextmanager
    def attached(self, model: nn.Module) -> Iterator[None]:
        """The slots must be observable."""
        with ExitStack() as hooks:
            for slot in self.slots:
                hook, modules = self._on_output, [model.get_submodule(slot.matmul_module)]
                if isinstance(slot, EmbeddingSlot):
                    hook, modules = self._on_head, slot.heads
                    for lookup in slot.lookups:
                        hooks.enter_context(watching(lookup, functools.partial(self._on_rows, slot)))
                for module in modules:
                    hooks.enter_context(module.register_forward_hook(functools.partial(hook, slot), with_kwargs=True))
            for block in self.blocks:
                on_block = functools.partial(self._on_block, block)
                hooks.enter_context(model.get_submodule(block).register_forward_hook(on_block))
            yield

    def for_the_missed(self) -> "Observer | None":
        """Of the slots that ran and got no gradient to weigh their inputs by, as a branch that the output ignores."""
        missed = [slot for slot in self.slots if slot.name in self._awaited - self._received]
        return Observer(self.statistics, missed) if missed else None

    def _anchored(self, output: Tensor) -> Tensor:
        return output if output.requires_grad else output + self._anchor

    def _on_head(self, slot: Slot, module: nn.Module, args: tuple, kwargs: dict[str, Tensor], output: Tensor) -> Tensor:
        output = self._anchored(output)
        if self.is_first_pass:
            self.statistics.add_inputs(slot.name, (*args, *kwargs.values())[0])
            if output.requires_grad:
                output.register_hook(functools.partial(self.statistics.add_head_gradients, slot.name))
        return output

    def _on_rows(self, slot: Slot, indices: Tensor, rows: Tensor) -> Tensor:
        rows = self._anchored(rows)
        if self.is_first_pass and rows.requires_grad:
            add = functools.partial(self.statistics.add_lookups, slot.name, len(slot.weight), indices.clone())
            rows.register_hook(add)
        return rows

    def _on_output(
        self, slot: Slot, module: nn.Module, args: tuple, kwargs: dict[str, Tensor], output: Tensor
    ) -> Tensor:
        output, x, name = self._anchored(output), (*args, *kwargs.values())[0], slot.name
        if self.is_first_pass:
            self.statistics.add_firsts(name, x.detach().flatten(1, -2).mean(1, keepdim=True) if slot.slides else x)
        if self.weighted and output.requires_grad:  # On copies, since a model may change either in place.
            self._awaited.add(name)
            return _Paired.apply(output, x.detach().clone(), functools.partial(self._receive, name))
        if self.is_first_pass:
            self.statistics.add_inputs(name, x)
            if output.requires_grad:  # It still does not where the model itself switches gradients off.
                output.register_hook(functools.partial(self.statistics.add_gradients, name))
        return output

    def _receive(self, name: str, x: Tensor, gradient: Tensor) -> None:
        self._received.add(name)
        self.statistics.add_weighted(name, x, gradient)

    def _on_block(self, name: str, module: nn.Module, args: tuple, output: Any) -> None:
        if (hidden := hidden_states(output)) is not None and hidden.requires_grad:
            hidden.register_hook(functools.partial(self.statistics.add_weighted, name, None))


def backpropagate(outputs: Outputs) -> None:
    if not outputs.rows.detach().sum().isfinite():
        raise UserError("The original model's outputs are not finite on the calibration data.")
    if outputs.rows.requires_grad:
        outputs.rows.backward(_probe(outputs))


class _Paired(torch.autograd.Function):
    """Hands on a layer's input together with the gradient at its output. A recomputed block brings that input back."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, x: Tensor, receive: Callable[[Tensor, Tensor], None]) -> Tensor:
        ctx.save_for_backward(x)
        ctx.receive = receive
        return output.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        ctx.receive(*ctx.saved_tensors, gradient)
        return gradient, None, None


def _probe(outputs: Outputs) -> Tensor:
    """A random gradient at the outputs whose covariance is the curvature of the KL divergence from the original.

    For logits that is `diag(p) - p p^T`, as for a label drawn from p. Random signs on every class give the same
    mean with less noise, since a confident prediction no longer counts only on its rare misses.
    """
    rows = outputs.rows.detach()
    probe = torch.empty_like(rows)
    step = max(1, 2**20 // rows.shape[1])
    for start in range(0, len(rows), step):
        chunk = rows[start : start + step].float()
        draws = chunk.new_empty(chunk.numel() // 8 + 1, dtype=torch.int64).random_(-(2**63), None)
        signs = draws.view(torch.int8)[: chunk.numel()].view(chunk.shape).float()  # Eight from each draw.
        if outputs.are_logits:
            p = chunk.softmax(-1)
            signs = p.sqrt().copysign_(signs)
            probe[start : start + step] = signs.addcmul_(p, signs.sum(-1, keepdim=True), value=-1)
        else:
            probe[start : start + step] = torch.ones_like(chunk).copysign_(signs)
    return probe
