"""What a model predicts, and how examples become its input.

No input is ever padded: only sequences of one length share a batch. So padding can enter no statistic, loss or
metric, and a tokenizer needs no pad token.
"""

import inspect
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from ...errors import UserError
from ..chat import with_chat_template
from ..corpus import AUDIO, IMAGE, Corpus
from .base import IGNORED, WINDOW, Batch, Outputs, Task
from .figures import Figure
from .media import DescribingTask, MediaTask
from .text import CausalTask, MaskedTask, Seq2SeqTask, TextTask

__all__ = ["IGNORED", "WINDOW", "Batch", "CausalTask", "Figure", "Outputs", "Task", "TextTask", "is_causal", "task_for"]

_MEDIA_INPUTS = {IMAGE: {"pixel_values", "flattened_patches"}, AUDIO: {"input_features", "input_values"}}


def is_causal(model: PreTrainedModel) -> bool:
    reads_text = model.main_input_name == "input_ids"
    return reads_text and model.can_generate() and not getattr(model.config, "is_encoder_decoder", False)


def task_for(model: PreTrainedModel, processor: Any, corpus: Corpus | None = None) -> Task:
    """`processor` is the model's tokenizer or processor, or None if it has none. With no corpus, the data is text."""
    arguments = inspect.signature(model.forward).parameters.keys()
    reads = [kind for kind, names in _MEDIA_INPUTS.items() if arguments & names]
    reads += ["text"] * (model.main_input_name == "input_ids")
    given = (corpus and corpus.media) or "text"
    if given not in reads:
        wanted = " or ".join(reads) or model.main_input_name
        raise UserError(f"{type(model).__name__} reads {wanted} data, not {given}.")
    if given != "text":
        if processor is None or isinstance(processor, PreTrainedTokenizerBase):
            raise UserError(f"{given.capitalize()} data needs the model's processor, and none was found.")
        return (DescribingTask if model.can_generate() else MediaTask)(model, processor, given)
    tokenizer = processor if isinstance(processor, PreTrainedTokenizerBase) else getattr(processor, "tokenizer", None)
    if tokenizer is None:
        raise UserError("Text needs the model's tokenizer, and none was found. In Python, pass `tokenizer=`.")
    if is_causal(model):
        return CausalTask(model, with_chat_template(tokenizer, processor))
    if model.can_generate():
        return Seq2SeqTask(model, tokenizer)
    if type(model).__name__ in MODEL_FOR_MASKED_LM_MAPPING_NAMES.values() and tokenizer.mask_token_id is not None:
        return MaskedTask(model, tokenizer)
    return TextTask(model, tokenizer)
