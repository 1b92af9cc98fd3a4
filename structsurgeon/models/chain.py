"""Run a model in parts: what comes before its blocks, each block alone, and what comes after them.

The model itself runs, with stand-ins for its blocks, so masks and positions are made as they always are.
"""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, suppress
from typing import Any, NamedTuple

from torch import Tensor, nn

from .placement import wrapped
from .replay import Call, Pass, Reached
from .walk import hidden_states

_BY_NAME = "hidden_states"


class Chain(NamedTuple):
    """Blocks that run once each, in turn, and hand each other nothing but the hidden states."""

    blocks: Mapping[str, nn.Module]
    like: Mapping[nn.Module, Callable[[Tensor], Any]]  # makes of hidden states what that block returns

    def enter(self, run: Pass) -> tuple[Tensor, list[Call]] | None:
        """The first block's hidden states, and each block's other arguments. None if the blocks do not run in turn."""
        blocks, calls, given = [*self.blocks.values()], list[Call](), list[Tensor]()

        def capture(block: nn.Module, hidden: Tensor, call: Call) -> Tensor:
            if block is not blocks[len(calls)]:
                raise Reached
            given.append(hidden)
            calls.append(call)
            if len(calls) == len(blocks):
                raise Reached
            return hidden

        with self._standing_in(capture), suppress(Reached):
            run()
        return (given[0], calls) if len(calls) == len(blocks) else None

    def through(self, name: str, call: Call, hidden: Tensor) -> Tensor:
        args, kwargs = call
        args, kwargs = (args, kwargs | {_BY_NAME: hidden}) if _BY_NAME in kwargs else ((hidden, *args[1:]), kwargs)
        output = hidden_states(self.blocks[name](*args, **kwargs))
        assert output is not None
        return output

    def leave(self, run: Pass, final: Tensor) -> Any:
        """What the pass gives if the last block gives `final`."""
        *_, last = self.blocks.values()
        with self._standing_in(lambda block, hidden, _: final if block is last else hidden):
            return run()

    def _standing_in(self, act: Callable[[nn.Module, Tensor, Call], Tensor]) -> AbstractContextManager[None]:
        def stand_in(block: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
            hidden, call = parted(args, kwargs)
            assert hidden is not None
            return self.like[block](act(block, hidden, call))

        return wrapped(self.blocks.values(), stand_in)


def parted(args: tuple, kwargs: dict[str, Any]) -> tuple[Tensor | None, Call]:
    """A block's hidden states, and its arguments with None in their place."""
    if _BY_NAME in kwargs:
        return hidden_states(kwargs[_BY_NAME]), Call(args, kwargs | {_BY_NAME: None})
    return hidden_states(args), Call((None, *args[1:]), kwargs)


def likeness(output: Any) -> Callable[[Tensor], Any]:
    """Only the hidden states are kept. A model that needs the rest is no chain."""
    if isinstance(output, Tensor):
        return lambda hidden: hidden
    rest = [None] * (len(output) - 1)
    return lambda hidden: (hidden, *rest)
