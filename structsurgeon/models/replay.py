"""Run a model's blocks one after the other over all the batches, without knowing how the model joins them.

To reach a block, the model itself runs, while each earlier block gives what the last one of its stack gave before.
So masks, positions and an encoder's outputs arrive as they always do, and only one block's activations are held.
"""

import functools
import mmap
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..errors import UserError
from ..integrations.pytorch import tree_leaves, tree_map_only
from .placement import wrapped
from .walk import find_blocks, hidden_states

_LARGE = 2**20  # bytes

Pass = Callable[[], object]
"""Runs the model on one batch."""


class Call(NamedTuple):
    """A block's arguments."""

    args: tuple
    kwargs: dict[str, Any]

    def to(self, block: nn.Module) -> Any:
        """The outputs of a float32 block. It gets copies, since some blocks write into their inputs."""
        args, kwargs = tree_map_only(Tensor, functools.partial(_cast, torch.float32, copy=True), tuple(self))
        return block(*args, **kwargs)

    @property
    def dtype(self) -> torch.dtype:
        tensors = (leaf for leaf in tree_leaves((self.args, self.kwargs)) if isinstance(leaf, Tensor))
        return next((tensor.dtype for tensor in tensors if tensor.is_floating_point()), torch.float32)


class Reached(Exception):
    """Ends a forward pass that has given what was wanted of it."""


class Replay:
    """The outputs so far of one version of a model, for each of `passes`."""

    def __init__(self, model: nn.Module, blocks: Sequence[str], passes: Sequence[Pass]) -> None:
        """`blocks` are in the order in which they run."""
        self.model, self.blocks, self.passes = model, blocks, passes
        self.outputs: dict[str, list[Any]] = {}  # by stack

    def calls(self, block: str) -> list[Call]:
        """All earlier blocks must have been advanced through."""
        found: list[Call] = []

        def capture(module: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> None:
            found.append(Call(*off_heap((args, kwargs))))
            raise Reached

        with wrapped([self.model.get_submodule(block)], capture):
            for at, run in enumerate(self.passes):
                with self._recalling(self.blocks[: self.blocks.index(block)], at), suppress(Reached):
                    run()
                if len(found) == at:
                    raise UserError(f"{block} does not run on every batch.")
        return found

    def result(self, at: int) -> Any:
        """What a pass gives, once all blocks have been advanced through."""
        with self._recalling(self.blocks, at):
            return self.passes[at]()

    def advance(self, block: str, calls: Sequence[Call], outputs: Iterable[Any]) -> None:
        self.outputs.pop(_stack(block), None)  # So that both sets are never held.
        self.outputs[_stack(block)] = [
            off_heap(tree_map_only(Tensor, functools.partial(_cast, call.dtype), output))
            for call, output in zip(calls, outputs, strict=True)
        ]

    def _recalling(self, blocks: Sequence[str], at: int) -> AbstractContextManager[None]:
        stacks = {self.model.get_submodule(name): _stack(name) for name in blocks}

        def recall(block: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
            return tree_map_only(Tensor, torch.clone, self.outputs[stacks[block]][at])

        return wrapped(stacks, recall)


def off_heap(tree: Any) -> Any:
    """Copies of the large tensors, each in pages of its own that go back to the system with it.

    glibc does not reuse the gap that a tensor leaves for another of its size. With a tensor held for every batch,
    the heap would grow to twice what it holds.
    """

    def moved(tensor: Tensor) -> Tensor:
        if not tensor.is_cpu or tensor.nbytes < _LARGE or not tensor.is_contiguous():
            return tensor
        pages = mmap.mmap(-1, tensor.nbytes, access=mmap.ACCESS_COPY)
        return torch.frombuffer(pages, dtype=tensor.dtype).view(tensor.shape).copy_(tensor)

    return tree_map_only(Tensor, moved, tree)


def replayable_blocks(model: nn.Module, run: Pass) -> list[str]:
    """The blocks in the order in which they run, up to the first that a `Replay` would not give its true arguments.

    That is one which runs twice, reads an earlier block than its stack's last, or does not give a sequence.
    """
    names = {module: name for name, module in model.named_modules()}
    seen: list[tuple[str, Call, Any]] = []

    def record(module: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        call = Call(*tree_map_only(Tensor, torch.clone, (args, kwargs)))
        output = forward(*args, **kwargs)
        seen.append((names[module], call, tree_map_only(Tensor, torch.clone, output)))
        return output

    with wrapped(find_blocks(model), record):
        run()
    order = [name for name, _, _ in seen]
    replay = Replay(model, order, [run])
    for at, (name, call, output) in enumerate(seen):
        try:
            is_same = order.count(name) == 1 and are_same(replay.calls(name)[0], call)
        except UserError:
            is_same = False
        if not is_same or hidden_states(output) is None:
            return order[:at]
        replay.advance(name, [call], [output])
    return order


def are_same(first: Call, second: Call) -> bool:
    """A cache, or any other object that a block may write into, is new in each pass, and so is never the same."""
    ours, theirs = (tree_leaves((call.args, call.kwargs)) for call in (first, second))
    return len(ours) == len(theirs) and all(
        a.shape == b.shape and torch.allclose(a, b, rtol=1e-2, atol=1e-4) if isinstance(a, Tensor) else a == b
        for a, b in zip(ours, theirs, strict=True)
    )


def _stack(block: str) -> str:
    return block.rpartition(".")[0]


def _cast(dtype: torch.dtype, tensor: Tensor, *, copy: bool = False) -> Tensor:
    return tensor.to(dtype, copy=copy) if tensor.is_floating_point() else tensor
