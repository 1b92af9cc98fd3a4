"""The training loop, on Accelerate."""

import itertools
import time
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import broadcast
from torch import Tensor, nn

from ..data.calibration import Split
from ..data.corpus import Example
from ..data.tasks import Batch, CausalTask
from ..errors import UserError
from ..measure.quality import quality_of
from ..measure.scores import as_is, collect
from ..progress import progress
from ..recipes.training import Options
from .batches import parts_of_epochs, whole_epochs
from .methods import pace_of, usual_rate
from .objective import Objective
from .samples import samples
from .sharding import shard
from .state import Position, gather_state, restore_state, snapshot, write_state

_WARM_UP = 0.05
_SECONDS_BETWEEN_SAVES = 120.0


class Loop:
    """Each step takes `batches_per_step` batches over all processes, so its result does not depend on their number."""

    def __init__(
        self,
        accelerator: Accelerator,
        student: nn.Module,
        objective: Objective,
        options: Options,
        file: Path,
        dtype: torch.dtype,
    ) -> None:
        self.best: dict[str, Tensor] = {}
        self.dtype = dtype  # in which the result will be saved
        self.accelerator, self.objective, self.options, self.file = accelerator, objective, options, file
        self.rate = options.learning_rate or usual_rate(student, options.method)
        if accelerator.is_fsdp2:
            shard(student, accelerator)
        trained = {name: value for name, value in student.named_parameters() if value.requires_grad}
        if not trained:
            raise UserError(f"--method {options.method} finds nothing to train in this model.")
        by_pace = {
            pace: [name for name in trained if pace_of(name) == pace] for pace in sorted({*map(pace_of, trained)})
        }
        groups = [{"params": [trained[name] for name in names], "pace": pace} for pace, names in by_pace.items()]
        optimizer = torch.optim.Adam(groups, lr=self.rate, betas=(0.9, 0.98))
        if accelerator.is_fsdp2:  # `prepare` tells parameters apart by address, and empty shards have none.
            self.student, self.optimizer = student, accelerator.prepare_optimizer(optimizer)
        else:
            self.student, self.optimizer = accelerator.prepare(student, optimizer)
        prepared = (value for group in self.optimizer.param_groups for value in group["params"])
        self.parameters = dict(zip(itertools.chain(*by_pace.values()), prepared, strict=True))

    def run(self, position: Position, examples: Sequence[Example] | None, held_out: Split) -> dict[str, Tensor]:
        """Train from `position`, which is kept up to date, and return the best parameters.

        With no `examples` the teacher writes the text.
        """
        self.position, self.held_out = position, held_out
        batches = self._batches(examples)
        if position.evaluations:
            self._restore()
            if position.scaler:
                self.accelerator.scaler.load_state_dict(position.scaler)
        else:
            self._evaluate()
            self._save()
        started, saved = time.monotonic() - position.seconds, position.seconds
        with progress("Training", 1.0) as bar:
            bar.n = bar.initial = done = self._done(position.step, position.tokens)
            while done < 1:
                group = list(itertools.islice(batches, self.options.batches_per_step))
                tokens = position.tokens + sum(batch.tokens for batch in group)
                if self.options.max_tokens and tokens > self.options.max_tokens and position.step:
                    break
                loss = self._step(group, done, self._done(position.step + 1, tokens))
                position.step, position.tokens = position.step + 1, tokens
                clock = torch.tensor(time.monotonic() - started, device=self.accelerator.device)
                position.seconds = float(broadcast(clock))  # All processes must stop and save together.
                self.accelerator.log({"loss": loss, "tokens": tokens}, position.step)
                done = self._done(position.step, tokens)
                bar.update(done - bar.n)
                due = done * self.options.evaluations >= len(position.evaluations)
                if due:
                    self._evaluate()
                if due or position.seconds - saved >= _SECONDS_BETWEEN_SAVES:
                    self._save()
                    saved = position.seconds
        if position.evaluations[-1]["step"] != position.step:
            self._evaluate()
        return self.best

    def _batches(self, examples: Sequence[Example] | None) -> Iterator[Batch]:
        """Those that the run has not had yet."""
        options, (task, teacher, *_) = self.options, self.objective
        start = self.position.step * (options.batches_per_step or 1)
        if examples is None:
            assert isinstance(task, CausalTask)
            return samples(teacher, task, options, start)
        limited = self.position.version > 1 and (options.most_tokens or options.max_minutes)
        parts = (parts_of_epochs if limited else whole_epochs)(task, examples, options)
        first = next(parts)
        self.one_pass = sum(batch.tokens for batch in first)  # It counts only in a run with no limit.
        return itertools.islice(itertools.chain(first, itertools.chain.from_iterable(parts)), start, None)

    def _restore(self) -> None:
        """An earlier release measured most tasks otherwise, so there the choice of the best state begins again."""
        position = self.position
        outdated = "quality" not in position.evaluations[0] and not self.objective.task.predicts_tokens
        if outdated:
            step, position.step, position.evaluations, position.best = position.step, 0, [], 0
            self._evaluate()
            position.step = step
        best = restore_state(self.file, self.parameters, self.optimizer)
        self.best = self.best if outdated else best

    def _done(self, step: int, tokens: int) -> float:
        """How much of the run is over, by its nearest limit."""
        options = self.options
        used = [
            (step, options.max_steps),
            (tokens, options.max_tokens),
            (self.position.seconds / 60, options.max_minutes),
        ]
        return min(1.0, max([spent / limit for spent, limit in used if limit] or [tokens / self.one_pass]))

    def _step(self, group: list[Batch], done: float, then: float) -> float:
        """The rate rises linearly over the first twentieth of the run, then falls linearly to zero."""
        accelerator = self.accelerator
        warmth = max(then, (self.position.step + 1) / 1000) / _WARM_UP
        for each in self.optimizer.param_groups:
            each["lr"] = self.rate * each["pace"] * min(1, warmth, (1 - done) / (1 - _WARM_UP))
        own = group[accelerator.process_index :: accelerator.num_processes]
        share = accelerator.num_processes / sum(batch.tokens for batch in group)
        total = torch.zeros((), device=accelerator.device)
        for batch in own:
            with nullcontext() if batch is own[-1] else accelerator.no_sync(self.student):
                loss = self.objective.loss(self.student, batch) * batch.tokens * share
                accelerator.backward(loss)
            total += loss.detach()
        total = accelerator.reduce(total, "mean")
        norm = accelerator.clip_grad_norm_(self.parameters.values(), 1.0)
        # Under fp16 the scaler skips a step whose gradient overflows, by design.
        if not total.isfinite() or (accelerator.scaler is None and not norm.isfinite()):
            what = "gradient" if total.isfinite() else "loss"
            raise UserError(f"The {what} is not finite at step {self.position.step + 1}. {self._likely_cause()}")
        self.optimizer.step()
        self.optimizer.zero_grad()
        return float(total)

    def _likely_cause(self) -> str:
        if self.accelerator.mixed_precision == "fp16":
            return "The activations may overflow fp16: use --mixed-precision bf16 or no."
        if self.position.step:
            return f"Training has diverged: use a --learning-rate below {self.rate:g}, and --overwrite."
        return "Nothing has been trained yet, so the checkpoint or the teacher gives such values on this data."

    def _evaluate(self) -> None:
        """On the parameters as they would be saved, since rounding to half precision can undo small steps."""
        exact = {name: value.detach().clone() for name, value in self.parameters.items() if value.dtype != self.dtype}
        with torch.no_grad():
            for name, value in exact.items():
                self.parameters[name].copy_(value.to(self.dtype))
            self._score()
            for name, value in exact.items():
                self.parameters[name].copy_(value)

    def _score(self) -> None:
        """A state is the best if its objective is the lowest so far, and its metric no worse than the start's."""
        task, teacher, position = self.objective.task, self.objective.teacher, self.position
        reference = None if teacher is None else as_is(teacher)
        scores = collect(as_is(self.student), reference, task, self.held_out.batches, None)
        quality: Any = quality_of(scores, task, self.held_out.name)
        metric, value = quality["metric"], quality["after"]
        record: dict[str, Any] = {"step": position.step, "objective": self.objective.value(scores)}
        record |= {"metric": metric, "original": quality["before"], "value": value}
        record |= {name: quality[name] for name in ("divergence", "agreement")} | {"quality": quality}
        position.evaluations.append(record)
        start, best = position.evaluations[0], position.evaluations[position.best]
        worse = value > start["value"] if quality.get("lower_is_better") else value < start["value"]
        if record is start or (not worse and record["objective"] < best["objective"]):
            position.best, self.best = len(position.evaluations) - 1, snapshot(self.parameters)
        self.accelerator.log({"held_out_objective": record["objective"], metric: value}, position.step)

    def _save(self) -> None:
        scaler = self.accelerator.scaler
        self.position.scaler = None if scaler is None else scaler.state_dict()
        tensors = gather_state(self.parameters, self.optimizer, self.best)
        if self.accelerator.is_main_process:
            write_state(self.file, self.position, tensors)
