"""A model's answer to a few inputs, as text, for each task that `run` knows."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from transformers import TextStreamer, pipeline

from ..data.chat import Template, with_chat_template
from ..data.corpus import PAIR, Corpus, Example
from ..data.tasks.answering import AnsweringTask
from ..data.tasks.generated import generate_greedily
from ..data.tasks.media import LONGEST_SOUND, is_cut, open_image, open_sound
from ..data.tasks.text import longest_input
from ..errors import UserError
from ..models.sentence import open_sentence_model
from ..models.source import Source
from ..models.uses import RANKING, SIMILARITY

Write = Callable[[str], None]
_SHOWN = 5  # labels


class _Streamer(TextStreamer):
    def __init__(self, tokenizer: Any, write: Write) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self._write, self.text = write, ""

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self.text += text
        self._write(text)


@dataclasses.dataclass
class Answerer:
    """It keeps the turns of a chat. Text is generated greedily, so that two models' answers can be compared."""

    source: Source
    task: str
    processor: Any
    device: str
    new_tokens: int

    def __post_init__(self) -> None:
        source, self.turns = self.source, list[tuple[str, str]]()
        self.tokenizer = getattr(self.processor, "tokenizer", self.processor)
        self.is_chat = self.task == "text-generation" and bool(getattr(self.processor, "chat_template", None))
        self.model: Any = source.model(self.device)
        if self.task == SIMILARITY.task:  # The model above has passed the checks of opening, and is only mapped.
            self.model = open_sentence_model(source, self.device)

    @torch.no_grad()
    def answer(self, inputs: Sequence[str], write: Write) -> str:
        """It also goes to `write`, as it comes."""
        if self.task in ("text-generation", "text2text-generation"):
            return self._generate(inputs[0], write)
        if self.task in (SIMILARITY.task, RANKING.task):
            text = _ranked(inputs[1:], self._scores(inputs[0], [*inputs[1:]]))
        else:
            text = self._span(*inputs) if self.task == "question-answering" else self._by_pipeline(inputs)
        write(text)
        return text

    def _generate(self, text: str, write: Write) -> str:
        if self.is_chat:
            self.turns.append(("user", text))
            text = Template(with_chat_template(self.tokenizer, self.processor)).render(*self.turns, unanswered=True)
        ids = self.tokenizer(text, add_special_tokens=not self.is_chat, return_tensors="pt", verbose=False).input_ids
        room = self._room_after(ids.shape[1] + 1) + 1
        room = longest_input(self.model) - 1 if self.model.config.is_encoder_decoder else room
        inputs, streamer = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}, _Streamer(self.tokenizer, write)
        generate_greedily(self.model, inputs, min(self.new_tokens, room), streamer=streamer)
        self.turns += [("assistant", streamer.text)] * self.is_chat
        return streamer.text

    def _room_after(self, tokens: int) -> int:
        if tokens > (limit := longest_input(self.model)):
            raise UserError(f"That needs {tokens:,} tokens, and {self.source} takes at most {limit:,}.")
        return limit - tokens

    def _scores(self, query: str, texts: list[str]) -> list[float]:
        if self.task == SIMILARITY.task:
            return self.model.similarity(self.model.encode_query([query]), self.model.encode_document(texts))[
                0
            ].tolist()
        pairs = [self.tokenizer(query, text, return_tensors="pt", verbose=False).to(self.device) for text in texts]
        self._room_after(max(each.input_ids.shape[1] for each in pairs))
        return [float(self.model(**each).logits) for each in pairs]

    def _span(self, question: str, context: str) -> str:
        task = AnsweringTask(self.model, self.tokenizer)
        examples = task.examples(Corpus("the input", [Example(question, other_texts=((PAIR, context),))]))
        batches = task.batches(examples, float("inf"))
        windows = (
            each for batch in batches for each in task.predictions(self.model, batch, task.run(self.model, batch))
        )
        return max(windows, key=lambda window: window[1])[2]

    def _by_pipeline(self, inputs: Sequence[str]) -> str:
        given: Any = inputs[0]
        if self.task in ("image-classification", "object-detection"):
            parts, given = (
                {"image_processor": getattr(self.processor, "image_processor", self.processor)},
                open_image(given),
            )
        elif self.task in ("audio-classification", "automatic-speech-recognition"):
            extractor = getattr(self.processor, "feature_extractor", self.processor)
            parts = {"feature_extractor": extractor, "tokenizer": getattr(self.processor, "tokenizer", None)}
            given = open_sound(given, extractor.sampling_rate)
            if is_cut(inputs[0]):
                raise UserError(f"{inputs[0]} is too long to try: give at most {LONGEST_SOUND} seconds of sound.")
        else:
            parts = {"tokenizer": self.tokenizer}
            self._room_after(len(self.tokenizer(*inputs, verbose=False).input_ids))
        if self.task == "fill-mask":
            given = given.replace("[MASK]", self.tokenizer.mask_token)
            if given.count(self.tokenizer.mask_token) != 1:
                raise UserError("The text must hold [MASK] once, for the word to fill in.")
        make: Any = pipeline
        run = make(self.task, self.model, device=self.device, **parts)
        if self.task == "automatic-speech-recognition":
            return run(given)["text"].strip()
        if self.task == "token-classification":
            found = run(given, aggregation_strategy="simple")
            names = [f"{each['entity_group']}: {each['word']}" for each in found]
            return "\n".join(map(_line, (each["score"] for each in found), names)) or "Nothing was found."
        given = dict(zip(("text", PAIR), inputs, strict=True)) if len(inputs) == 2 else given
        found = run(given) if self.task == "object-detection" else run(given, top_k=_SHOWN)
        names = [each.get("label") or each["token_str"] for each in found]
        return _ranked(names, [each["score"] for each in found]) or "Nothing was found."


def _line(score: float, name: str) -> str:
    return f"{score:6.3f}  {name}"


def _ranked(names: Sequence[str], scores: Sequence[float]) -> str:
    return "\n".join(_line(*pair) for pair in sorted(zip(scores, names, strict=True), reverse=True))
