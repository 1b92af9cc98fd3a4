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
from .answering import AnsweringTask
from .base import IGNORED, MEDIA_TOKENS, WINDOW, Batch, Outputs, Task
from .detection import DetectionTask
from .embedding import EmbeddingTask
from .media import DescribingTask, MediaTask, SpellingTask
from .metrics import Metric
from .scoring import ScoringTask
from .tagging import TaggingTask
from .text import CausalTask, MaskedTask, TextTask
from .translating import Seq2SeqTask

_MEDIA_INPUTS = {IMAGE: {"pixel_values", "flattened_patches"}, AUDIO: {"input_features", "input_values"}}
_BY_CHARACTERS = {  # These need to know where each token lies in the text, which only a fast tokenizer tells.
    "QuestionAnswering": AnsweringTask,
    "QuestionAnsweringSimple": AnsweringTask,
    "TokenClassification": TaggingTask,
}


def is_causal(model: PreTrainedModel) -> bool:
    reads_text = model.main_input_name == "input_ids"
    return reads_text and model.can_generate() and not getattr(model.config, "is_encoder_decoder", False)


def media_of(model: PreTrainedModel) -> list[str]:
    """What it reads besides text."""
    arguments = inspect.signature(model.forward).parameters.keys()
    return [kind for kind, names in _MEDIA_INPUTS.items() if arguments & names]


def task_for(model: PreTrainedModel, processor: Any, corpus: Corpus | None = None, encoder: Any = None) -> Task:
    """`processor` is the model's tokenizer or processor, or None if it has none. With no corpus, the data is text.

    `encoder` is the `SentenceTransformer` that the model is a part of, if any.
    """
    arguments = inspect.signature(model.forward).parameters.keys()
    reads = media_of(model) + ["text"] * (model.main_input_name == "input_ids")
    given = (corpus and corpus.media) or "text"
    if given not in reads:
        wanted = " or ".join(reads) or model.main_input_name
        raise UserError(f"{type(model).__name__} reads {wanted} data, not {given}.")
    if given != "text":
        if processor is None or isinstance(processor, PreTrainedTokenizerBase):
            raise UserError(f"{given.capitalize()} data needs the model's processor, and none was found.")
        if type(model).__name__.endswith("ForCTC") and hasattr(processor, "tokenizer"):
            return SpellingTask(model, processor, given)
        if type(model).__name__.endswith("ForObjectDetection") and hasattr(processor, "post_process_object_detection"):
            return DetectionTask(model, processor, given)
        return (DescribingTask if model.can_generate() else MediaTask)(model, processor, given)
    if encoder is not None:
        return EmbeddingTask(model, encoder)
    tokenizer = processor if isinstance(processor, PreTrainedTokenizerBase) else getattr(processor, "tokenizer", None)
    if tokenizer is None:
        raise UserError("Text needs the model's tokenizer, and none was found. In Python, pass `tokenizer=`.")
    if is_causal(model):
        return CausalTask(model, with_chat_template(tokenizer, processor))
    if model.can_generate():
        return Seq2SeqTask(model, tokenizer)
    if type(model).__name__ in MODEL_FOR_MASKED_LM_MAPPING_NAMES.values() and tokenizer.mask_token_id is not None:
        return MaskedTask(model, tokenizer)
    head = type(model).__name__.rpartition("For")[2]
    if head == "SequenceClassification" and model.config.num_labels == 1:
        return ScoringTask(model, tokenizer)
    if head.startswith("QuestionAnswering") and ("start_positions" not in arguments or "cls_index" in arguments):
        return TextTask(model, tokenizer)  # It chooses cells of a table, or searches for the span itself.
    if head in _BY_CHARACTERS and tokenizer.is_fast:
        return _BY_CHARACTERS[head](model, tokenizer)
    return TextTask(model, tokenizer)
