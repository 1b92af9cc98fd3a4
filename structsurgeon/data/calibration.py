"""Choose the batches that a conversion is fitted on, and the ones that it is measured on."""

from typing import NamedTuple

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..errors import UserError
from .sampling import sample_batches
from .tasks import Batch, CausalTask, Task, reads_text, task_for
from .text import Corpus, hold_out

_SAMPLES = "samples from the original model"
_HELD_OUT_TOKENS = 4096


class Split(NamedTuple):
    name: str
    batches: list[Batch]

    @property
    def tokens(self) -> int:
        return sum(batch.inputs["input_ids"].numel() for batch in self.batches)


class Calibration(NamedTuple):
    task: Task | None = None
    fitting: Split | None = None
    held_out: Split | None = None


def prepare(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase | None,
    data: Corpus | None,
    eval_data: Corpus | None,
    tokens: int,
    *,
    fitting: bool = True,
) -> Calibration:
    """`tokens` tokens to fit on, unless `fitting` is off, and others to measure on."""
    if tokenizer is None or not reads_text(model):
        if data is None and eval_data is None:
            return Calibration()
        if reads_text(model):
            raise UserError("Text needs the model's tokenizer, and none was found. In Python, pass `tokenizer=`.")
        raise UserError(f"This model reads {model.main_input_name}, and only text can be given as data.")
    task = task_for(model, tokenizer)
    held_out_tokens = min(_HELD_OUT_TOKENS, tokens // 4)
    fitted_on = held_out = None
    if eval_data is not None:
        held_out = _split(task, eval_data.name, task.texts(eval_data), held_out_tokens)
    if data is not None:
        texts = task.texts(data)
        if eval_data is None or eval_data.documents == data.documents:
            texts, rest = hold_out(texts)
            held_out = _split(task, f"the last tenth of {data.name}", rest, held_out_tokens)
        # Many short passages from all over the data give better statistics than a few long ones.
        fitted_on = _split(task, data.name, [texts[at] for at in torch.randperm(len(texts)).tolist()], tokens)
    elif isinstance(task, CausalTask) and (fitting or held_out is None):
        own, more = sample_batches(model, task, tokens if fitting else 0, 0 if held_out else held_out_tokens)
        fitted_on, held_out = Split(_SAMPLES, own), held_out or Split(f"fresh {_SAMPLES}", more)
    return Calibration(task, fitted_on if fitting else None, held_out)


def _split(task: Task, name: str, texts: list[str], tokens: int) -> Split:
    batches = task.batches(texts, tokens)
    if not batches:
        raise UserError(f"There is too little text in {name}. Give more: about 100 kB is enough.")
    return Split(name, batches)
