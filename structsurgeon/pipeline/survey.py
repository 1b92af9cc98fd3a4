"""What one pass shows of a model: which layers read one input, and whether its blocks can be calibrated apart."""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..data.tasks import Outputs
from ..errors import UserError
from ..integrations.pytorch import tree_leaves, tree_map_only, writes
from ..models.chain import Chain, likeness, parted
from ..models.placement import wrapped
from ..models.replay import Call, are_same
from ..models.slots import EmbeddingSlot, Slot
from ..models.walk import enclosing_block, find_blocks, find_projections, hidden_states

BEFORE, AFTER = "before the blocks", "after the blocks"


class Survey(NamedTuple):
    reads: dict[str, str]  # For each layer that ran, the first of its block to read the same inputs.
    chain: Chain | None
    parts: dict[str, str]  # Where in the chain each slot runs, but for the embeddings: a block, BEFORE or AFTER.


class _Notes:
    """Hooks that follow the pass. A place is a block's name, or the number of blocks that have run."""

    def __init__(self, model: nn.Module) -> None:
        self.names = {module: name for name, module in model.named_modules()}
        self.place: str | int = 0
        self.places, self.inputs = defaultdict[str, set[str | int]](set), defaultdict[str, list[int]](list)
        self.input: tuple[Any, int, int] = None, 0, 0  # the latest, its writes and its number
        self.calls: dict[str, Call] = {}
        self.like: dict[nn.Module, Callable[[Tensor], Any]] = {}
        self.hidden: Tensor | None = None
        self.is_chain = True

    def on_layer(self, name: str, module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        self.places[name].add(self.place)
        if isinstance(x := next(iter((*args, *kwargs.values())), None), Tensor):
            latest, count, number = self.input
            self.input = x, writes(x), number + (x is not latest or writes(x) != count)
            self.inputs[name].append(self.input[2])

    def on_block(self, block: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        (hidden, call), name = parted(args, kwargs), self.names[block]
        self.is_chain &= name not in self.calls and hidden is not None
        self.is_chain &= hidden is None or self.hidden is None or torch.equal(hidden, self.hidden)
        self.calls[name] = call = Call(*tree_map_only(Tensor, lambda each: each, tuple(call)))  # In new containers.
        self.place, before = name, [*map(writes, _tensors(call))]
        output = forward(*args, **kwargs)
        self.place, hidden = len(self.calls), hidden_states(output)
        self.is_chain &= hidden is not None and before == [*map(writes, _tensors(call))]
        if hidden is not None:
            self.hidden, self.like[block] = hidden.clone(), likeness(output)
        return output


@torch.no_grad()
def survey(model: PreTrainedModel, slots: Sequence[Slot], run: Callable[[], Outputs]) -> Survey:
    """The slots must be observable. `run` is a pass over one batch, which gives the same each time."""
    layers = {slot.name: slot for slot in (*find_projections(model), *slots) if not isinstance(slot, EmbeddingSlot)}
    tables = [slot for slot in slots if isinstance(slot, EmbeddingSlot)]
    modules = {name: model.get_submodule(slot.matmul_module) for name, slot in layers.items()}
    modules |= {name: module for slot in tables for name, module in slot.modules.items()}
    notes = _Notes(model)
    with ExitStack() as hooks, wrapped(find_blocks(model), notes.on_block):
        for name, module in modules.items():
            hook = functools.partial(notes.on_layer, name)
            hooks.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
        rows = run().rows
    firsts = dict[tuple, str]()
    reads = {
        name: firsts.setdefault((layers[name].block or name, *numbers), name)
        for name, numbers in notes.inputs.items()
        if name in layers
    }

    parts: dict[str | int, str] = {0: BEFORE, len(notes.calls): AFTER} | {name: name for name in notes.calls}
    found = {name: {parts.get(place) for place in places} for name, places in notes.places.items()}
    for slot in slots:
        for name, module in slot.modules.items() if isinstance(slot, EmbeddingSlot) else [(slot.name, None)]:
            usual = BEFORE if isinstance(module, nn.Embedding) else parts.get(slot.block or "", AFTER)
            notes.is_chain &= len(found.setdefault(name, {usual})) == 1 and None not in found[name]
            notes.is_chain &= module is None or found[name] == {usual}
    chain = Chain({name: model.get_submodule(name) for name in notes.calls}, notes.like)
    # A model that allows gradient checkpointing has blocks that keep nothing from one run to the next.
    if notes.is_chain and notes.calls and model.supports_gradient_checkpointing:
        with suppress(UserError):
            if _runs_in_parts(model, chain, notes, run, rows):
                return Survey(reads, chain, {name: str(min(each, key=str)) for name, each in found.items()})
    return Survey(reads, None, {})


def _runs_in_parts(model: nn.Module, chain: Chain, notes: _Notes, run: Callable[[], Outputs], rows: Tensor) -> bool:
    """Whether stand-ins get the blocks' true arguments and give the true outputs, and no gradient goes round them."""
    anchor, started = torch.zeros((), requires_grad=True), list[nn.Module]()

    def anchored(module: nn.Module, args: tuple, output: Any) -> Any:
        return output + anchor if not started and isinstance(output, Tensor) and output.is_floating_point() else output

    with ExitStack() as hooks, torch.enable_grad():
        first = next(iter(chain.blocks.values()))
        hooks.enter_context(first.register_forward_pre_hook(lambda block, _: started.append(block)))
        for module, name in notes.names.items():
            if any(each.ndim > 1 for each in module.parameters(recurse=False)) and not enclosing_block(model, name):
                hooks.enter_context(module.register_forward_hook(anchored))
        _, calls = chain.enter(run) or (None, [])
        started.clear()
        assert notes.hidden is not None
        again = chain.leave(run, notes.hidden).rows
    return (
        len(calls) == len(notes.calls)
        and all(map(are_same, calls, notes.calls.values()))
        and not any(each.requires_grad for each in (again, *_tensors(calls)))
        and again.shape == rows.shape
        and torch.allclose(again, rows, rtol=1e-4, atol=1e-5)
    )


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]
