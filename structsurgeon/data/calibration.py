"""Choose the batches that a model is fitted on, and the ones that it is measured on."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, NamedTuple, cast

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..errors import UserError
from ..models.walk import find_slots
from ..recipes.effort import Effort
from .built_in import conversations, corpus_for, stand_in_processor
from .corpus import AUDIO, IMAGE, Corpus, Example
from .sampling import SAMPLE_LENGTH, Memoize, draw_anew, sample_batches
from .tasks import MEDIA_TOKENS, WINDOW, Batch, CausalTask, MaskedTask, Task, is_causal, media_of, task_for

SAMPLES = "samples from the original model"
HELD_OUT_TOKENS = 24 * SAMPLE_LENGTH  # of running text, which tell a change of 2% from none
_HELD_OUT_PREDICTIONS = 4096  # tokens of other models that predict them, and of all such models in training
_HELD_OUT_FOR_EXAMPLES = 24576  # where an example makes only one, or a few
_FOR_A_LIMIT, _FOR_TRAINING = 4, 2  # times as much
_PARTS = {10: "a tenth", 5: "a fifth", 2: "half"}
_WILL_DO = {
    None: "about 100 kB of text like that which it will read",
    IMAGE: "a folder of about 150 images like those that it will see, which need no labels",
    AUDIO: "a folder of about 150 short recordings like those that it will hear, which need no transcripts",
}

Sampler = Callable[..., list[list[Batch]]]


class Split(NamedTuple):
    name: str
    batches: list[Batch]

    @property
    def tokens(self) -> int:
        return sum(batch.tokens for batch in self.batches)

    def first(self, tokens: int) -> list[Batch]:
        """The fewest batches from the start that hold so many tokens."""
        totals = itertools.accumulate(batch.tokens for batch in self.batches)
        return self.batches[: 1 + sum(total < tokens for total in totals)]


class Calibration(NamedTuple):
    task: Task | None = None
    fitting: Split | None = None
    held_out: Split | None = None


def tokens_for(model: PreTrainedModel, effort: Effort) -> int:
    """They depend on no choice of layers, so that one calibration serves all."""
    widest = max((max(slot.weight.shape) for slot in find_slots(model, embeddings=False) if slot.block), default=0)
    return max(effort.tokens, math.ceil(effort.for_each_channel * widest / WINDOW) * WINDOW)


def prepare(
    model: PreTrainedModel,
    processor: Any,
    data: Corpus | None,
    eval_data: Corpus | None,
    tokens: int,
    *,
    fitting: bool = True,
    **choices: Any,
) -> Calibration:
    """`tokens` tokens to fit on, unless `fitting` is off, and others to measure on.

    With no data, a model that is not fitted is measured only if it writes its own text. One that has no processor goes
    without both if no inputs can be made for it.
    """
    given = functools.partial(_prepared, model, data=data, eval_data=eval_data, tokens=tokens, fitting=fitting)
    lacks_processor = processor is None or (_medium(model) and isinstance(processor, PreTrainedTokenizerBase))
    if data or eval_data or (fitting and not lacks_processor):
        return given(processor, **choices)
    if fitting:
        processor = stand_in_processor(model, _medium(model))
    elif not is_causal(model):
        return Calibration()
    with suppress(UserError):
        return given(processor, **choices)
    return Calibration()


def _prepared(
    model: PreTrainedModel,
    processor: Any,
    *,
    data: Corpus | None,
    eval_data: Corpus | None,
    tokens: int,
    fitting: bool,
    memoize: Memoize = draw_anew,
    encoder: Any = None,
    for_a_limit: bool = False,
    sample_share: float = 0.0,
    fills_up: bool = False,
) -> Calibration:
    """Beside `data`, a causal model writes `sample_share` of the tokens itself, so that the fit holds on other text.
    With `fills_up` it also writes what the data lacks."""
    with nullcontext() if data or eval_data else asking_for_data(model):
        task = task_for(model, processor, data or eval_data or Corpus("", [], _medium(model)), encoder)
    task.needs_labels, task.original = False, lambda: model
    task.scores_answers, task.sampled_length = True, SAMPLE_LENGTH
    measured = _to_measure_on(task, tokens) * (_FOR_A_LIMIT if for_a_limit else 1)
    sample = functools.partial(sample_batches, model, cast(CausalTask, task), memoize=memoize)
    if data is not None:
        examples, held_out = _divide(task, data, eval_data, measured, tokens)
        writes = fitting and isinstance(task, CausalTask)
        own = _with_samples(task, data.name, examples, tokens, sample, sample_share * writes, fills_up and writes)
    elif isinstance(task, CausalTask):
        own, held_out = _written_by_itself(task, eval_data, tokens * fitting, measured, sample)
    else:
        own, held_out = _built_in(model, task, eval_data, tokens * fitting, measured)
    return Calibration(task, own if fitting else None, held_out)


def _medium(model: PreTrainedModel) -> str | None:
    """What it is calibrated on by default, if not text."""
    return None if is_causal(model) else next(iter(media_of(model)), None)


def _with_samples(
    task: Task, name: str, examples: list[Example], tokens: int, sample: Sampler, share: float, fills_up: bool
) -> Split:
    """Many short passages from all over the data give better statistics than a few long ones."""
    given = make_split(task, name, shuffled(examples), round(tokens * (1 - share)))
    count = max(round(given.tokens * share / (1 - share)), (tokens - given.tokens) * fills_up)
    return Split(f"{name} and {SAMPLES}", interleaved(given.batches, *sample(count))) if count else given


def _written_by_itself(
    task: CausalTask, eval_data: Corpus | None, tokens: int, measured: int, sample: Sampler
) -> tuple[Split, Split]:
    held_out = eval_data and _measured_on(task, eval_data, measured)
    if held_out is None and task.tokenizer.chat_template:
        with suppress(UserError):  # A template may refuse plain turns.
            held_out = _measured_on(task, conversations(), measured)
    own, more = sample(tokens, 0 if held_out else measured) if tokens or not held_out else ([], [])
    apart = [task.batch(each.inputs["input_ids"].view(-1, min(SAMPLE_LENGTH, task.window))) for each in more]
    return Split(SAMPLES, own), held_out or Split(f"fresh {SAMPLES}", apart)


def _built_in(
    model: PreTrainedModel, task: Task, eval_data: Corpus | None, tokens: int, measured: int
) -> tuple[Split, Split]:
    held_out = eval_data and _measured_on(task, eval_data, measured)
    if held_out and not tokens:
        return Split("", []), held_out
    with asking_for_data(model), torch.no_grad():
        corpus = corpus_for(task, max(tokens * 5 // 4, 2 * measured))
        examples = task.examples(corpus)
        if held_out is None:
            examples, rest = task.hold_out(examples, 5)
            held_out = sampled_split(task, f"{_PARTS[5]} of {corpus.name}", rest, measured)
        own = make_split(task, corpus.name, shuffled(examples), tokens)
        task.run(model, own.batches[0])
    return own, held_out


@contextmanager
def asking_for_data(model: PreTrainedModel, kind: type[UserError] = UserError) -> Iterator[None]:
    """Around work on the built-in data."""
    try:
        yield
    except kind as error:
        raise UserError(
            f"{error}\nPass --data with {_WILL_DO[_medium(model)]}. "
            "Or pass --calibration-tokens 0 to fit from the weights alone, which loses much more quality."
        ) from error


def divide(task: Task, data: Corpus, eval_data: Corpus | None) -> tuple[list[Example], Split]:
    """The examples to train on, and others by which to choose the best state."""
    tokens = _HELD_OUT_PREDICTIONS if task.predicts_tokens else _FOR_TRAINING * _to_measure_on(task, math.inf)
    return _divide(task, data, eval_data, tokens, math.inf)


def held_out_alone(task: Task, eval_data: Corpus | None, teacher: Callable[[], PreTrainedModel]) -> Split:
    """For a causal model that trains on its teacher's samples."""
    assert isinstance(task, CausalTask)
    if eval_data is not None:
        return _measured_on(task, eval_data, _HELD_OUT_PREDICTIONS)
    return Split(f"fresh {SAMPLES}", sample_batches(teacher(), task, _HELD_OUT_PREDICTIONS)[0])


def _to_measure_on(task: Task, fitted: float) -> int:
    if isinstance(task, CausalTask | MaskedTask):
        return HELD_OUT_TOKENS
    usual = min(_HELD_OUT_PREDICTIONS, fitted / 4) if task.predicts_tokens else min(_HELD_OUT_FOR_EXAMPLES, fitted)
    return int(usual) * task.measuring


def _divide(
    task: Task, data: Corpus, eval_data: Corpus | None, tokens: int, fitted: float
) -> tuple[list[Example], Split]:
    """The examples to take `fitted` tokens from, and up to `tokens` tokens that are not among them."""
    if eval_data is not None and (rest_of_data := data.without(eval_data)).rows:
        examples = task.examples(rest_of_data)
        return examples, _measured_on(task, eval_data, tokens)
    examples = task.examples(data)
    parts = 10 if task.predicts_tokens else _parts(examples, tokens, fitted)
    examples, rest = task.hold_out(examples, parts)
    split = sampled_split if task.predicts_tokens else make_split  # The other tasks hold out at random.
    return examples, split(task, f"{_PARTS[parts]} of {data.name}", rest, tokens)


def _parts(examples: list[Example], tokens: int, fitted: float) -> int:
    """More than a tenth is held out where that is too little, and the fit can spare it."""
    total = sum(example.size / 4 if example.media is None else MEDIA_TOKENS for example in examples)
    possible = [10, *(parts for parts in _PARTS if total - total / parts >= fitted)]
    return next((parts for parts in possible if total / parts >= tokens), possible[-1])


def _measured_on(task: Task, corpus: Corpus, tokens: int) -> Split:
    return sampled_split(task, corpus.name, task.examples(corpus), tokens)


def sampled_split(task: Task, name: str, examples: Sequence[Example], tokens: float) -> Split:
    """From all over the examples, and the same on every run."""
    from_start = task.is_outdated and task.predicts_tokens
    return _split(name, (task.batches if from_start else task.sample)(examples, tokens))


def make_split(task: Task, name: str, examples: Sequence[Example], tokens: float, size: int = WINDOW) -> Split:
    return _split(name, task.batches(examples, tokens, size))


def _split(name: str, batches: list[Batch]) -> Split:
    if not batches:
        raise UserError(f"There is too little in {name}. Give more: about 100 kB of text is enough.")
    return Split(name, batches)


def interleaved(*groups: Sequence[Batch]) -> list[Batch]:
    """Each group spread evenly, so that any stretch has them in about the same shares."""
    placed = [((at + 0.5) / len(group), batch) for group in groups for at, batch in enumerate(group)]
    return [batch for _, batch in sorted(placed, key=lambda each: each[0])]


def shuffled(items: Sequence[Any]) -> list[Any]:
    return [items[at] for at in torch.randperm(len(items)).tolist()]
