"""What a model's class is for, and an input to try it on."""

from typing import NamedTuple

from transformers.models.auto import modeling_auto as auto


class Use(NamedTuple):
    task: str  # as the Hub names it
    example: tuple[str, ...]
    parts: tuple[str, ...] = ("tokenizer",)  # of its processor, as `pipeline` names them

    @property
    def reads_files(self) -> bool:
        """Then the example only stands for a user's own file."""
        return self.parts != ("tokenizer",)


_PHOTO, _SOUND = ("photo.jpg",), ("sound.wav",)
_QUESTION, _ANSWER = "When does the library open?", "The library opens at nine on weekdays."
RANKING = Use("text-ranking", (_QUESTION, "Bake the bread for forty minutes.", _ANSWER, "Trains leave every hour."))
SIMILARITY = RANKING._replace(task="sentence-similarity")
CHAT_EXAMPLE = "Why is the sky blue?"
_TRANSCRIBING = Use("automatic-speech-recognition", _SOUND, ("feature_extractor", "tokenizer"))
# By the end of the auto class's name. The first that has a class wins.
_USES = {
    "SpeechSeq2Seq": (auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES, _TRANSCRIBING),
    "CTC": (auto.MODEL_FOR_CTC_MAPPING_NAMES, _TRANSCRIBING),
    "CausalLM": (auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, Use("text-generation", ("Once upon a time",))),
    "Seq2SeqLM": (
        auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
        Use("text2text-generation", (f"translate English to German: {_ANSWER}",)),
    ),
    "MaskedLM": (auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES, Use("fill-mask", ("The capital of France is [MASK].",))),
    "SequenceClassification": (
        auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
        Use("text-classification", ("The film was slow to start, but I loved it.",)),
    ),
    "TokenClassification": (
        auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES,
        Use("token-classification", ("Marie Curie left Warsaw for the University of Paris.",)),
    ),
    "QuestionAnswering": (
        auto.MODEL_FOR_QUESTION_ANSWERING_MAPPING_NAMES,
        Use("question-answering", (_QUESTION, _ANSWER)),
    ),
    "ImageClassification": (
        auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
        Use("image-classification", _PHOTO, ("image_processor",)),
    ),
    "ObjectDetection": (
        auto.MODEL_FOR_OBJECT_DETECTION_MAPPING_NAMES,
        Use("object-detection", _PHOTO, ("image_processor",)),
    ),
    "AudioClassification": (
        auto.MODEL_FOR_AUDIO_CLASSIFICATION_MAPPING_NAMES,
        Use("audio-classification", _SOUND, ("feature_extractor",)),
    ),
}


def use_of(model_class: str) -> Use | None:
    """For the name of one of transformers' classes, or of the auto class that opens a model with its own code."""
    for ending, (classes, use) in _USES.items():
        names = (name for each in classes.values() for name in ([each] if isinstance(each, str) else each))
        if model_class == f"AutoModelFor{ending}" or model_class in names:
            return use
    return None
