"""Calibrate block by block: forwards for H and the hidden states at the blocks' borders, then backwards for G.

A step takes all the batches through one part of the model, from files to files. So a killed run loses one step, and a
block's sums stay in memory until they are whole. Several processes take neighbouring steps, each one batch behind the
one before it, which gives the very sums of a single process.
"""

import dataclasses
import functools
import itertools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from ..data.tasks import Outputs
from ..models.chain import Chain
from ..models.placement import resident
from ..models.precision import HALVES
from ..models.replay import Call
from ..progress import progress
from .job import Job
from .observer import Observer, backpropagate
from .survey import AFTER, BEFORE

logger = logging.getLogger(__name__)

_FORWARD, _BACKWARD = 2, 3  # the work of a step, for each weight and batch
_HIDDEN, _GRADIENT = "hidden", "gradient"


class Part(NamedTuple):
    """What is to be observed before the blocks, in one of them, or after them."""

    observer: Observer
    collecting: Callable[[], AbstractContextManager[None]]


class _Step(NamedTuple):
    name: str
    part: Part | None
    advance: Callable[[int], None]  # takes one batch through
    batches: range
    work: int  # for each batch
    spent: Sequence[Path]  # the files that no later step reads


def border_bytes(dtype: torch.dtype) -> int:
    """Of a hidden state's value in a file."""
    return 2 if dtype in HALVES else 4


@dataclasses.dataclass
class Sweeps:
    job: Job
    chain: Chain
    passes: Sequence[Callable[[], Outputs]]
    with_gradients: int  # So many of the first passes go backwards too.
    forwards: Mapping[str, Part]  # the parts that have anything left to observe on the way there
    backwards: Mapping[str, Part]  # and on the way back
    folder: Path
    is_narrow: bool  # The model is saved in 16 bits, so the files hold no more.
    calls: list[list[Call]] = dataclasses.field(default_factory=list)  # by batch and block

    def __post_init__(self) -> None:
        self.names = [BEFORE, *self.chain.blocks, AFTER]  # Border n lies between part n - 1 and part n.
        self.all, self.returning = range(len(self.passes)), range(self.with_gradients)

    def run(self) -> bool:
        """False, with nothing observed, if some batch does not take the chain's way."""
        cache, (_, count, wait) = self.job.cache, self.job.cache.processes
        forwards, backwards = self._parts_left()
        if any(self.folder.glob("*.safetensors")):
            logger.warning("Resuming the calibration.")
        wait()
        for at, run in enumerate(self.passes):
            with torch.no_grad():
                if (entered := self.chain.enter(run)) is None:
                    return False
            self.calls.append(entered[1])
            if 0 in forwards and cache.is_main_process:
                self._write(_HIDDEN, 1, at, entered[0])
        steps = [*map(self._forwards, filter(None, forwards)), *map(self._backwards, backwards)]
        with progress("Calibrating", sum(step.work * len(step.batches) for step in steps)) as bar:
            for start in range(0, len(steps), count):
                wait()
                self._take_together(steps[start : start + count], bar)
        if cache.is_main_process:
            cache.discard(self.folder)
        return True

    def _parts_left(self) -> tuple[range, range]:
        """Those to go through forwards, and then backwards. Each sweep starts from the nearest files that are whole."""
        there, back = ([*map(self.names.index, parts)] for parts in (self.forwards, self.backwards))
        backwards, end = range(0), len(self.names) - 1
        if back:
            top = next(at for at in range(max(back), end + 1) if at == end or self._has(_GRADIENT, at + 1))
            backwards = range(top, min(back) - 1, -1)
        there += [part - 1 for part in backwards if part and not self._has(_HIDDEN, part)]
        if not there:
            return range(0), backwards
        first = next(at for at in range(min(there), -1, -1) if not at or self._has(_HIDDEN, at, self.all))
        return range(first, max(there) + 1), backwards

    def _take_together(self, steps: Sequence[_Step], bar: tqdm) -> None:
        index, _, wait = self.job.cache.processes
        own = steps[index] if index < len(steps) else None
        with ExitStack() as taking:
            if own:
                taking.enter_context(self._taking(own))
            for turn in range(max(at + len(step.batches) for at, step in enumerate(steps))):
                if own and turn - index in own.batches:
                    own.advance(turn - index)
                wait()
                bar.update(sum(step.work for at, step in enumerate(steps) if turn - at in step.batches))
            for at in range(len(steps)):  # In turn, since two steps may each add to one layer's record.
                if at == index:
                    taking.close()
                wait()
        for file in () if index else itertools.chain.from_iterable(step.spent for step in steps):
            file.unlink(missing_ok=True)

    @contextmanager
    def _taking(self, step: _Step) -> Iterator[None]:
        block, model = self.chain.blocks.get(step.name), self.job.model
        with nullcontext() if block is None else resident(block, self.job.placement):
            if step.part is None:
                yield
                return
            with step.part.collecting():
                with step.part.observer.attached(model):
                    yield
                if again := step.part.observer.for_the_missed():
                    with again.attached(model):
                        for at in step.batches:
                            step.advance(at)

    def _forwards(self, part: int) -> _Step:
        name = self.names[part]

        @torch.no_grad()
        def advance(at: int) -> None:
            hidden = self.chain.through(name, self.calls[at][part - 1], self._read(_HIDDEN, part, at))
            if at in self.returning or self.names[part + 1] != AFTER:
                self._write(_HIDDEN, part + 1, at, hidden)

        spent = self._files(_HIDDEN, part, self.all[len(self.returning) :])
        return _Step(name, self.forwards.get(name), advance, self.all, _FORWARD * self._weights(name), spent)

    def _backwards(self, part: int) -> _Step:
        name, advance = self.names[part], functools.partial(self._backpropagate, part)
        spent = [*self._files(_HIDDEN, part), *self._files(_GRADIENT, part + 1)]
        return _Step(name, self.backwards.get(name), advance, self.returning, _BACKWARD * self._weights(name), spent)

    @torch.enable_grad()
    def _backpropagate(self, part: int, at: int) -> None:
        name = self.names[part]
        if name == BEFORE:
            output, _ = self.chain.enter(self.passes[at]) or (torch.empty(0), None)
            if output.requires_grad:
                output.backward(self._read(_GRADIENT, 1, at).to(output))
            return
        hidden = self._read(_HIDDEN, part, at).requires_grad_()
        if name == AFTER:  # On a copy, since a model may change it in place.
            backpropagate(self.chain.leave(self.passes[at], hidden.clone()))
        elif (output := self.chain.through(name, self.calls[at][part - 1], hidden.clone())).requires_grad:
            output.backward(self._read(_GRADIENT, part + 1, at).to(output))
        self._write(_GRADIENT, part, at, torch.zeros_like(hidden) if hidden.grad is None else hidden.grad)

    def _weights(self, name: str) -> int:
        module = self.job.model.get_output_embeddings() if name == AFTER else self.chain.blocks.get(name)
        return 0 if module is None else sum(each.numel() for each in module.parameters())

    def _files(self, kind: str, border: int, batches: range | None = None) -> list[Path]:
        return [self._file(kind, border, at) for at in (self.returning if batches is None else batches)]

    def _file(self, kind: str, border: int, at: int) -> Path:
        return self.folder / f"{kind}-{border}-{at}.safetensors"

    def _has(self, kind: str, border: int, batches: range | None = None) -> bool:
        return all(file.exists() for file in self._files(kind, border, batches))

    def _write(self, kind: str, border: int, at: int, tensor: Tensor) -> None:
        values = tensor.detach().cpu()
        tensors = {"values": values.bfloat16() if self.is_narrow and values.dtype.itemsize > 2 else values}
        if self.is_narrow and kind == _GRADIENT:  # Rounding adds 0.1% to G's diagonal for each block that follows.
            scales = values.abs().amax(-1, keepdim=True).float().clamp_min(1e-30) / 256
            tensors = {"values": (values / scales).to(torch.float8_e4m3fn), "scales": scales}
        notes = {"dtype": str(tensor.dtype).removeprefix("torch.")}
        self.job.cache.write(self._file(kind, border, at), tensors, notes)

    def _read(self, kind: str, border: int, at: int) -> Tensor:
        tensors, notes = self.job.cache.read(self._file(kind, border, at))
        values = tensors["values"].float() * tensors["scales"] if "scales" in tensors else tensors["values"]
        device = self.job.model.device if kind == _GRADIENT else self._device(border)
        return values.to(device, getattr(torch, notes["dtype"]), copy=True)

    def _device(self, part: int) -> torch.device:
        """A loaded model's blocks may lie on several."""
        block = self.chain.blocks[self.names[min(part, len(self.chain.blocks))]]
        return self.job.placement.device or next(block.parameters()).device
