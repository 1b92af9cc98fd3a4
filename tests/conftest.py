import json
import os
import random
import threading

if "PYTEST_XDIST_WORKER" in os.environ:  # torch reads this when it is imported.
    os.environ["OMP_NUM_THREADS"] = "1"

import numpy as np
import pytest
import soundfile
import torch
import transformers
from accelerate.state import AcceleratorState
from huggingface_hub import constants, hf_api
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers.utils import hub as transformers_hub

if not torch.cuda.is_available():  # Triton reads this when it is imported, which transformers does.
    os.environ["TRITON_INTERPRET"] = "1"

from structsurgeon.cli.main import main
from structsurgeon.kernels import cpu
from structsurgeon.measure import timing
from structsurgeon.recipes.effort import EFFORTS, Effort

from .hub import TOKEN, Hub
from .tiny import VOCABULARY, build


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def little_effort(monkeypatch, request):
    """Tiny models need far fewer tokens than real ones."""
    if request.node.get_closest_marker("shipped_efforts"):
        return
    monkeypatch.setattr(timing, "_NEW_TOKENS", 2)
    monkeypatch.setitem(EFFORTS, "default", Effort(tokens=1024, depth=3, iterations=8))
    monkeypatch.setitem(EFFORTS, "best", EFFORTS["best"]._replace(tokens=1024, depth=3, iterations=8, trial_tokens=256))


@pytest.fixture
def fresh_accelerate():
    AcceleratorState._reset_state(reset_partial_state=True)
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture
def float_activations():
    """For comparing a low-bit core with its matrix, exactly."""
    with cpu.activations("float"):
        yield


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
    build("gpt2", initializer_range=0.1).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def text_file(tmp_path_factory, text):
    file = tmp_path_factory.mktemp("data") / "my text [1].txt"
    file.write_text(text + "\n", encoding="utf-8")
    return file


@pytest.fixture(scope="session")
def labelled_file(tmp_path_factory, text):
    file = tmp_path_factory.mktemp("data") / "rows [1].tsv"
    rows = "".join(f"{int('é' in line[:9])}\t{line}\n" for line in text.splitlines())
    file.write_text(f"Label\ttext_a\n{rows}", encoding="utf-8")
    return file


@pytest.fixture(scope="session")
def image_folder(tmp_path_factory):
    """Dark images of class 0, and bright ones of class 1."""
    folder, rng = tmp_path_factory.mktemp("images"), np.random.default_rng(0)
    for at in range(60):
        (folder / f"LABEL_{at % 2}").mkdir(exist_ok=True)
        pixels = rng.integers(128, size=(20, 20, 3), dtype=np.uint8) + np.uint8(127 * (at % 2))
        Image.fromarray(pixels).save(folder / f"LABEL_{at % 2}/{at}.png")
    return folder


@pytest.fixture(scope="session")
def audio_folder(tmp_path_factory):
    """Tones of a tenth of a second, in stereo and at another rate than any model's."""
    folder, time = tmp_path_factory.mktemp("sounds"), np.arange(2205) / 22050
    for at in range(12):
        soundfile.write(
            folder / f"{at}.{('wav', 'flac')[at % 2]}", np.sin(2 * np.pi * np.outer(time, [200 + 50 * at] * 2)), 22050
        )
    return folder


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """The client reads HF_ENDPOINT when it is imported, so what it made of that is patched."""
    with Hub() as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        # transformers makes its client on first use, and it would keep a patched ENDPOINT for good.
        for api in (hf_api.api, transformers_hub.hf_api()):
            monkeypatch.setattr(api, "endpoint", server.url)
        for name, value in {
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_TOKEN_PATH": str(tmp_path / "token"),
            "HF_HUB_DISABLE_XET": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        yield server
        server.shutdown()


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory, source, text_file):
    """The folder of `source`, pruned."""
    return converted(tmp_path_factory, source, "--data", text_file, "--effort", "fast", "--keep", 0.3)


@pytest.fixture(scope="session")
def default_checkpoint(tmp_path_factory, source, text_file):
    """The same with the default core and size."""
    return converted(tmp_path_factory, source, "--data", text_file, "--effort", "fast")


@pytest.fixture(params=["sparse", "trellis"])
def each_checkpoint(request, checkpoint, default_checkpoint):
    return checkpoint if request.param == "sparse" else default_checkpoint


def converted(tmp_path_factory, *arguments):
    out = tmp_path_factory.mktemp("models") / "converted"
    assert main(["convert", *map(str, arguments), f"--out={out}"]) == 0
    return out


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Run a command in a scratch folder. Returns its JSON or its screen, or its errors if it is to fail."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        assert main([*map(str, arguments)]) == status
        out, err = capsys.readouterr()
        return err if status else json.loads(out) if "--json" in arguments else out

    return run
