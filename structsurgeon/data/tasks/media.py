"""Tasks on images and sounds, which go through the model's own processor."""

import functools
import io
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
import soundfile
import soxr
import torch
from accelerate.utils import extract_model_from_parallel
from PIL import Image, ImageOps
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import PreTrainedModel

from ...errors import explained
from ...progress import progress
from ..corpus import AUDIO, HUB, Example
from .base import IGNORED, MEDIA_TOKENS, WINDOW, Batch, Outputs, Task, failing_as, labelled_outputs
from .generated import Written, chrf, generate_greedily, room_for, word_error_rate
from .metrics import Metric

logger = logging.getLogger(__name__)

LONGEST_SOUND = 30  # seconds
_LONGEST_DESCRIPTION = 64  # tokens that a model writes itself


class MediaTask(Task):
    def __init__(self, model: PreTrainedModel, processor: Any, media: str) -> None:
        super().__init__(model)
        self.processor, self.media = processor, media
        self.one_at_a_time = media == AUDIO or "input_ids" in self.arguments  # Their lengths differ.
        self._warned = False

    def batches(self, examples: Sequence[Example], tokens: float, size: int = WINDOW) -> list[Batch]:
        examples, step = _first(examples, tokens), 1 if self.one_at_a_time else max(1, size // MEDIA_TOKENS)
        parts = (examples[start : start + step] for start in range(0, len(examples), step))
        return [Batch({}, self._classes(part), tuple(part)) for part in parts]

    def settings(self, batches: Sequence[Batch]) -> list[Any]:
        """The processor runs only when a batch does. Its tokenizer is known by what it makes of the texts."""
        parts = (self.processor, *(part for _, part in sorted(vars(self.processor).items())))
        described = [(type(part).__name__, part.to_json_string()) for part in parts if hasattr(part, "to_json_string")]
        tokenizer: Any = getattr(self.processor, "tokenizer", None)
        texts = [self._text(example) for batch in batches for example in batch.media] if tokenizer is not None else []
        return [*super().settings(batches), described, [tokenizer(text, verbose=False).input_ids for text in texts]]

    def _text(self, example: Example) -> str:
        return example.text or example.label or f"an {self.media}"

    def _call(self, model: Any, batch: Batch) -> Any:
        return super()._call(model, batch._replace(inputs=_fitting(model, self._prepared(batch))))

    def _inputs(self, batch: Batch) -> dict[str, Tensor]:
        return batch.inputs

    def _prepared(self, batch: Batch) -> dict[str, Tensor]:
        example, paired = batch.media[0], "input_ids" in self.arguments and hasattr(self.processor, "tokenizer")
        return self._processed(batch.media, self._text(example) if paired else None)

    def _processed(self, examples: Sequence[Example], text: str | None) -> dict[str, Tensor]:
        options: dict[str, Any] = {"return_tensors": "pt"} | ({} if text is None else {"text": [text]})
        with failing_as(type(self.processor).__name__):
            if self.media != AUDIO:
                return dict(self.processor(images=[open_image(example.media) for example in examples], **options))
            extractor = getattr(self.processor, "feature_extractor", self.processor)
            sounds = [open_sound(example.media, extractor.sampling_rate) for example in examples]
            options["sampling_rate"] = extractor.sampling_rate
            return dict(extractor(sounds, **options) if text is None else self.processor(audio=sounds, **options))

    def _truth(self, example: Example) -> str | None:
        """The example's text, unless that runs on past what the model hears."""
        if not (example.text and self.media == AUDIO and is_cut(example.media)):
            return example.text
        if not self._warned:
            logger.warning("Sounds over %d seconds are cut, and so their texts are not used.", LONGEST_SOUND)
            self._warned = True
        return None


class SpellingTask(MediaTask):
    """A CTC model. Most of its frames are blank, so its transcript is what counts."""

    describes = True

    def predictions(self, model: nn.Module, batch: Batch, outputs: Outputs) -> list[Written]:
        text = self.processor.tokenizer.decode(outputs.rows.argmax(-1).tolist())
        return [Written(text, self._truth(batch.media[0]))]

    def metrics(self, own: list[Any], reference: list[Any] | None) -> list[Metric]:
        return word_error_rate(own, reference)


class DescribingTask(MediaTask):
    """A model that writes about its input is teacher-forced with the given text or, with none, with the original's."""

    predicts_tokens = describes = True

    def __init__(self, model: PreTrainedModel, processor: Any, media: str) -> None:
        super().__init__(model, processor, media)
        self.one_at_a_time = True
        self.model, self.tokenizer = model, getattr(processor, "tokenizer", None)
        self.has_decoder = getattr(model.config, "is_encoder_decoder", False)
        self.prompt = None if self.has_decoder else _prompt(processor, media)
        self._made: dict[Example, Batch] = {}  # The model may be trained later, and the batches must not change.
        self.limit = getattr(self.config, "max_target_positions", None) or WINDOW

    def batches(self, examples: Sequence[Example], tokens: float, size: int = WINDOW) -> list[Batch]:
        examples = _first(examples, tokens)
        new = [example for example in examples if example not in self._made]
        with progress("Describing" if new else None, len(new)) as bar:
            for example in new:
                self._made[example] = self._batch(example)
                bar.update()
        return [self._made[example] for example in examples]

    def settings(self, batches: Sequence[Batch]) -> list[Any]:
        return [*super().settings(batches), self.prompt]

    def generations(self, model: nn.Module, batches: Sequence[Batch]) -> list[Written]:
        written = []
        for batch in batches if self.tokenizer is not None else ():
            assert batch.labels is not None and self.tokenizer is not None
            ids, start = self._written(model, batch.media[0], room_for(int((batch.labels != IGNORED).sum())))
            text = self.tokenizer.decode(ids[start:], skip_special_tokens=True)
            written.append(Written(text, self._truth(batch.media[0])))
        return written

    def metrics(self, own: list[Any], reference: list[Any] | None) -> list[Metric]:
        return (word_error_rate if self.media == AUDIO else chrf)(own, reference)

    def _written(self, model: nn.Module, example: Example, tokens: int) -> tuple[Tensor, int]:
        """And where the text starts. `generate` knows what comes before it, such as Whisper's language and task."""
        inputs = _fitting(extract_model_from_parallel(model), self._processed([example], self.prompt))
        output = generate_greedily(model, inputs, min(tokens, self.limit // 2), output_scores=True)
        return (ids := output["sequences"][0].cpu()), len(ids) - len(output["scores"])

    def _batch(self, example: Example) -> Batch:
        given, limit = self.tokenizer is not None and self._truth(example), self.limit
        writer = self.model if given or self.original is None else self.original()
        ids, start = self._written(writer, example, 1 if given else _LONGEST_DESCRIPTION)
        if given and self.tokenizer is not None:
            text = self.tokenizer(f" {example.text}", add_special_tokens=False).input_ids
            end = [] if self.tokenizer.eos_token_id is None else [self.tokenizer.eos_token_id]
            ids = torch.cat([ids[:start], torch.tensor(text + end)[: max(1, limit - start)]])
        labels = pad(ids[start:], (start - 1, 0), value=IGNORED)
        name = "decoder_input_ids" if self.has_decoder else "input_ids"
        return Batch({name: ids[None, :-1]}, labels[None], (example,))

    def _prepared(self, batch: Batch) -> dict[str, Tensor]:
        inputs = self._processed(batch.media, self.prompt)
        if not self.has_decoder and "input_ids" in inputs:  # Whatever has an entry for each token grows with the text.
            shape, length = inputs["input_ids"].shape, batch.inputs["input_ids"].shape[1]
            for name, tensor in inputs.items():
                if tensor.shape == shape:
                    inputs[name] = pad(tensor, (0, length - shape[1]), value=int(name == "attention_mask"))
        return inputs | batch.inputs

    def run(self, model: nn.Module, batch: Batch) -> Outputs:
        assert batch.labels is not None
        logits = self._call(model, batch).logits[:, -batch.labels.shape[1] :]
        return labelled_outputs(logits, batch.labels)


def _fitting(model: Any, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    """Processors give float32, whatever the model's dtype."""
    return {name: x.to(model.device, model.dtype if x.is_floating_point() else None) for name, x in inputs.items()}


def _prompt(processor: Any, media: str) -> str | None:
    """For a decoder that takes the image or the sound among its tokens."""
    if not getattr(processor, "chat_template", None):
        token = getattr(processor, f"{media}_token", None)
        return None if token is None else str(token)
    turn = {"role": "user", "content": [{"type": media}, {"type": "text", "text": f"Describe this {media}."}]}
    with explained("The model's chat template refuses a conversation", Exception):
        return processor.apply_chat_template([turn], add_generation_prompt=True)


def _first(examples: Sequence[Example], tokens: float) -> Sequence[Example]:
    return examples[: int(min(len(examples), max(1, tokens / MEDIA_TOKENS)))]


@contextmanager
def _opened(media: Any, kind: str) -> Iterator[IO[bytes]]:
    name = "in one of the rows" if isinstance(media, bytes) else media
    with explained(f"Cannot read the {kind} {name}", Exception):  # Each decoder has errors of its own.
        if isinstance(media, str) and HUB.fullmatch(media):
            media = _downloaded(media)
        with io.BytesIO(media) if isinstance(media, bytes) else Path(media).open("rb") as file:
            yield file


@functools.lru_cache(maxsize=512)  # A conversion runs each of its examples many times.
def _downloaded(address: str) -> bytes:
    from datasets.utils.file_utils import xopen

    with xopen(address, "rb") as file:
        return bytes(file.read())


def open_image(media: Any) -> Image.Image:
    with _opened(media, "image") as file, Image.open(file) as image:
        upright = ImageOps.exif_transpose(image)
        if upright.mode.startswith("I"):  # Converting would clip 16 bits to 8.
            upright = Image.fromarray((np.asarray(upright) >> 8).astype(np.uint8))
        return Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright.convert("RGBA")).convert("RGB")


def open_sound(media: Any, rate: int) -> np.ndarray:
    """Its start, as one channel at `rate`."""
    with _opened(media, "sound") as file, soundfile.SoundFile(file) as sound:
        samples = sound.read(LONGEST_SOUND * sound.samplerate, "float32", always_2d=True).mean(1)
        if not (len(samples) and np.isfinite(samples).all()):
            raise ValueError("it is empty, or its samples are not finite")
        return soxr.resample(samples, sound.samplerate, rate)


def is_cut(media: Any) -> bool:
    with _opened(media, "sound") as file:
        return bool(soundfile.info(file).duration > LONGEST_SOUND)
