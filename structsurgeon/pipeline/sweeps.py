"""Calibrate block by block: forwards for the hidden states at the blocks' borders, then backwards for the statistics.

A step takes all the batches through one part of the model, from files to files. So a killed run loses one step, and a
block's sums stay in memory until they are whole. Several processes take neighbouring steps, each one batch behind the
one before it, which gives the very sums of a single process.
"""

import dataclasses
import functools
import itertools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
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

_FORWARD, _BACKWARD = 2, 7  # the work of a step, for each weight
_HIDDEN, _GRADIENT = "hidden", "gradient"


class Part(NamedTuple):
    """What is to be observed before the blocks, in one of them, or after them."""

    observer: Observer
    collecting: Callable[[], AbstractContextManager[None]]


class _Step(NamedTuple):
    start: Callable[[], AbstractContextManager[Callable[[int], None]]]  # gives what takes one batch through
    work: int
    spent: Sequence[Path] = ()  # the files that no later step reads


def border_bytes(dtype: torch.dtype) -> tuple[int, int]:
    """Of a hidden state's value in a file, and of a gradient's."""
    return (2, 1) if dtype in HALVES else (4, 4)


@dataclasses.dataclass
class Sweeps:
    job: Job
    chain: Chain
    passes: Sequence[Callable[[], Outputs]]
    parts: Mapping[str, Part]  # those that have anything left to observe
    folder: Path
    is_narrow: bool  # The model is saved in 16 bits, so the files hold no more.
    calls: list[list[Call]] = dataclasses.field(default_factory=list)  # by batch and block

    def __post_init__(self) -> None:
        self.names = [BEFORE, *self.chain.blocks, AFTER]  # Border n lies between part n - 1 and part n.

    def run(self) -> bool:
        """False, with nothing observed, if some batch does not take the chain's way."""
        cache, (index, count, wait) = self.job.cache, self.job.cache.processes
        wanted = [self.names.index(name) for name in self.parts]
        end = len(self.names) - 1
        top = next(at for at in range(max(wanted), end + 1) if at == end or self._has(_GRADIENT, at + 1))
        lacking = [border for border in range(1, top + 1) if not self._has(_HIDDEN, border)]
        if top < end or len(lacking) < top:
            logger.warning("Resuming the calibration.")
        wait()
        for at, run in enumerate(self.passes):
            with torch.no_grad():
                if (entered := self.chain.enter(run)) is None:
                    return False
            self.calls.append(entered[1])
            if 1 in lacking and cache.is_main_process:
                self._write(_HIDDEN, 1, at, entered[0])
        steps = [self._forwards(border - 1) for border in lacking if border > 1]
        steps += [self._backwards(part) for part in range(top, min(wanted) - 1, -1)]
        with progress("Calibrating", sum(step.work for step in steps) * len(self.passes)) as bar:
            for start in range(0, len(steps), count):
                wait()
                self._take_together(steps[start : start + count], index, bar)
        if cache.is_main_process:
            cache.discard(self.folder)
        return True

    def _take_together(self, steps: Sequence[_Step], index: int, bar: tqdm) -> None:
        wait, batches = self.job.cache.processes.wait_for_everyone, range(len(self.passes))
        with steps[index].start() if index < len(steps) else nullcontext() as advance:
            for turn in range(len(batches) + len(steps) - 1):
                if advance and turn - index in batches:
                    advance(turn - index)
                wait()
                bar.update(sum(step.work for at, step in enumerate(steps) if turn - at in batches))
        wait()
        for file in itertools.chain.from_iterable(step.spent for step in steps) if not index else ():
            file.unlink(missing_ok=True)

    def _forwards(self, part: int) -> _Step:
        name = self.names[part]

        @torch.no_grad()
        def advance(at: int) -> None:
            hidden = self.chain.through(name, self.calls[at][part - 1], self._read(_HIDDEN, part, at))
            self._write(_HIDDEN, part + 1, at, hidden)

        @contextmanager
        def start() -> Iterator[Callable[[int], None]]:
            with resident(self.chain.blocks[name], self.job.placement):
                yield advance

        return _Step(start, _FORWARD * self._weights(name))

    def _backwards(self, part: int) -> _Step:
        name, model = self.names[part], self.job.model
        uses = {"heads": name == AFTER, "lookups": name == BEFORE}
        advance = functools.partial(self._backpropagate, part)

        @contextmanager
        def start() -> Iterator[Callable[[int], None]]:
            own = self.parts.get(name)
            block = resident(self.chain.blocks[name], self.job.placement) if name in self.chain.blocks else None
            with block or nullcontext(), own.collecting() if own else nullcontext():
                with own.observer.attached(model, **uses) if own else torch.enable_grad():
                    yield advance
                if own and (again := own.observer.for_the_missed()):
                    with again.attached(model, **uses):
                        for at in range(len(self.passes)):
                            advance(at)

        spent = [*self._files(_HIDDEN, part), *self._files(_GRADIENT, part + 1)]
        return _Step(start, _BACKWARD * self._weights(name), spent)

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

    def _files(self, kind: str, border: int) -> list[Path]:
        return [self._file(kind, border, at) for at in range(len(self.passes))]

    def _file(self, kind: str, border: int, at: int) -> Path:
        return self.folder / f"{kind}-{border}-{at}.safetensors"

    def _has(self, kind: str, border: int) -> bool:
        return all(file.exists() for file in self._files(kind, border))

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
