"""What a model is fitted and measured on when it is given no data."""

import io
import itertools
import random
from importlib.resources import files
from typing import Any

import numpy as np
import transformers
from PIL import Image, ImageEnhance
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedModel, PreTrainedTokenizerFast

from ..errors import UserError
from .corpus import BUILT_IN_IMAGES, IMAGE, PAIR, RANDOM_TOKENS, Corpus, Example
from .tasks import MEDIA_TOKENS, AnsweringTask, MediaTask, ScoringTask, Task, TextTask

_TEXT = "the built-in text"
_SIDE, _MOST_IMAGES = 224, 1024  # pixels
_LONGEST_RANDOM = 96  # tokens


class Numerals(PreTrainedTokenizerFast):
    """In place of a tokenizer: a token's text is its number."""


class PlainImages(transformers.ViTImageProcessorPil):
    """In place of an image processor."""


def image_size(model: PreTrainedModel) -> list[int]:
    """The height and the width, for a model that has no processor to say them."""
    side = getattr(getattr(model.config, "vision_config", model.config), "image_size", _SIDE)
    return np.broadcast_to(side, 2).tolist()


def stand_in_processor(model: PreTrainedModel, media: str | None) -> Any:
    """For a model that has none. There is none for sounds."""
    if media == IMAGE:
        height, width = image_size(model)
        return PlainImages(size={"height": height, "width": width})
    config = model.config.get_text_config()
    if media is not None or not (count := getattr(config, "vocab_size", 0)):
        return None
    core = Tokenizer(models.WordLevel({str(token): token for token in range(count)}, unk_token="0"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    start = getattr(config, "bos_token_id", None)
    return Numerals(tokenizer_object=core, bos_token=str(start) if start in range(count) else None)


def corpus_for(task: Task, tokens: int) -> Corpus:
    """It is the same on every call. Of what can be made without end, it has about `tokens`.

    The images fit far worse than a user's own, so they serve only a model that has no processor to read those.
    """
    if type(task) is MediaTask and isinstance(task.processor, PlainImages):
        return _images(min(_MOST_IMAGES, tokens // MEDIA_TOKENS))
    if not isinstance(task, TextTask):
        raise UserError(f"This model needs {task.media} data to calibrate on.")
    if isinstance(task.tokenizer, Numerals):
        return _random_tokens(task.vocabulary, tokens)
    passages, chats = [each.splitlines() for each in _entries("passages")], conversations().rows
    if isinstance(task, AnsweringTask | ScoringTask):
        pairs = [(question, passage) for *questions, passage in passages for question in questions]
        return _paired(pairs + [(chat.messages[0][1], chat.messages[1][1]) for chat in chats])
    turns = (content for chat in chats for _, content in chat.messages)
    texts = [*_entries("sentences", "\n"), *_entries("snippets"), *itertools.chain(*passages), *turns]
    if task.classifies and "entail" in str(task.config.id2label).lower():
        return _paired([*zip(texts[1::2], texts[::2], strict=False)])
    return Corpus(_TEXT, [*map(Example, random.Random(0).sample(texts, len(texts)))])


def conversations() -> Corpus:
    turns = (zip(itertools.cycle(["user", "assistant"]), each.split("\n-\n")) for each in _entries("conversations"))
    return Corpus("the built-in conversations", [Example(messages=tuple(each)) for each in turns])


def _entries(name: str, separator: str = "\n%\n") -> list[str]:
    return (files(__package__) / "texts" / f"{name}.txt").read_text(encoding="utf-8").strip().split(separator)


def _paired(pairs: list[tuple[str, str]]) -> Corpus:
    return Corpus(_TEXT, [Example(first, other_texts=((PAIR, second),)) for first, second in pairs])


def _random_tokens(vocabulary: int, tokens: int) -> Corpus:
    draw = random.Random(0)
    lengths = (draw.randrange(8, _LONGEST_RANDOM, 8) for _ in range(1 + 2 * tokens // _LONGEST_RANDOM))
    return Corpus(RANDOM_TOKENS, [Example(" ".join(map(str, draw.choices(range(vocabulary), k=k)))) for k in lengths])


def _images(count: int) -> Corpus:
    """Crops of scikit-learn's two photographs."""
    from sklearn.datasets import load_sample_images  # It takes a second to import.

    draw, photographs, rows = random.Random(0), load_sample_images().images, []
    for _ in range(count):
        _cropped(photographs, draw).save(file := io.BytesIO(), "bmp")
        rows.append(Example(media=file.getvalue()))
    return Corpus(BUILT_IN_IMAGES, rows, IMAGE)


def _cropped(photographs: list[np.ndarray], draw: random.Random) -> Image.Image:
    """At any scale and in any colours, since two photographs have few of either."""
    pixels = draw.choice(photographs)
    side = round(min(pixels.shape[:2]) * 2 ** draw.uniform(-2.5, 0))
    top, left = (draw.randint(0, size - side) for size in pixels.shape[:2])
    crop = pixels[top : top + side, left : left + side, draw.sample(range(3), 3)]
    image = Image.fromarray(np.rot90(crop[:, :: draw.choice([1, -1])], draw.choice([0, 0, 0, 1, 2, 3])))
    for change in (ImageEnhance.Color, ImageEnhance.Contrast, ImageEnhance.Brightness):
        image = change(image).enhance(draw.uniform(0.6, 1.4))
    sharpness = min(_SIDE, round(_SIDE * 2 ** draw.uniform(-3.5, 1.5)))  # Users' images may be small ones, enlarged.
    return image.resize((sharpness, sharpness)).resize((_SIDE, _SIDE))
