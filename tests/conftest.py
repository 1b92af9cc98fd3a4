import random

import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from structsurgeon.fitting.effort import EFFORTS, Effort

from .tiny import VOCABULARY, build


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def little_effort(monkeypatch):
    """Tiny models need far fewer tokens than real ones."""
    monkeypatch.setitem(EFFORTS, "default", Effort(tokens=1024, depth=3, iterations=8))


@pytest.fixture(scope="session")
def text():
    rng = random.Random(0)
    words = ["".join(rng.choices("abcdefghilmnoprstué", k=rng.randint(2, 6))) for _ in range(300)]
    return "\n".join(" ".join(rng.choices(words, k=rng.randint(5, 9))) for _ in range(400))


@pytest.fixture(scope="session")
def tokenizer(text):
    """It has no pad token."""
    core = Tokenizer(models.BPE(unk_token="<unk>"))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    special = {"eos_token": "<eos>", "unk_token": "<unk>", "mask_token": "<mask>"}
    core.train_from_iterator([text], trainers.BpeTrainer(vocab_size=VOCABULARY, special_tokens=[*special.values()]))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, **special)


@pytest.fixture(scope="session")
def source(tmp_path_factory, tokenizer):
    """The folder of a tiny GPT-2."""
    folder = tmp_path_factory.mktemp("models") / "tiny"
    build("gpt2").save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def text_file(tmp_path_factory, text):
    file = tmp_path_factory.mktemp("data") / "my text [1].txt"
    file.write_text(text + "\n", encoding="utf-8")
    return file
