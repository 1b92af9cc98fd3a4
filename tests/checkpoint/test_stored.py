"""Checkpoints that earlier releases wrote must open whole, for ever. Never rewrite those in stored/.

`python -m tests.checkpoint.test_stored stored/vN` adds those that no folder has, for a new format version or mixer.
"""

import functools
import json
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.testing import assert_close
from transformers import PreTrainedTokenizerFast

import structsurgeon
from structsurgeon.checkpoint.loader import FORMAT_VERSION
from structsurgeon.checkpoint.save import read_report, save_checkpoint
from structsurgeon.data import calibration, reading
from structsurgeon.kernels.trellis_code import RATES
from structsurgeon.models.source import Source
from structsurgeon.recipes.file import read_recipe
from structsurgeon.registry import CORES, MIXERS
from structsurgeon.report.screen import summarize
from structsurgeon.training.state import STATE_VERSION

from ..tiny import MIXERS_AND_CORES, build, shake

STORED = Path(__file__).parents[1] / "stored"
RECIPES = {
    **{mixer: f"mixer: {mixer}" for mixer in [*MIXERS, "none"]},
    **{f"{mixer}-before-mlp": f"{{mixer: {mixer}, insert: before-mlp}}" for mixer in MIXERS},
    **{f"{mixer}-sequence": f"{{mixer: {mixer}, insert: sequence}}" for mixer in ("capacitance", "sprugnoli")},
    **{f"{mixer}-low-bit": f"{{mixer: {mixer}, bits: 6}}" for mixer in [*MIXERS, "none"]},
    **{f"{mixer}-trellis": f"{{version: 3, mixer: {mixer}, bits: 6}}" for mixer in MIXERS},
}
FOLDERS = sorted(STORED.glob("v*/*"))


@pytest.mark.usefixtures("float_activations")
@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: f"{folder.parent.name}-{folder.name}")
@torch.no_grad()
def test_it_opens_and_gives_its_outputs(folder):
    source, expected = Source(str(folder)), load_file(folder / "outputs.safetensors")
    logits = source.model()(expected.get("ids", expected.get("pixels"))).logits
    assert_close(logits, expected["logits"], atol=1e-4, rtol=1e-4)
    report = read_report(source)
    assert read_recipe(str(folder)).mixer == report["recipe"]["mixer"] in summarize(report)


def test_a_stored_training_state_resumes(run, caplog):
    shutil.copytree(STORED / "training-v1", ".", dirs_exist_ok=True)
    options = [
        "--data",
        "text.txt",
        "--teacher",
        "original",
        "--max-steps",
        "4",
        "--batch-tokens",
        "16",
        "--learning-rate",
        "0.01",
        "--json",
    ]
    resumed, unbroken = (
        run("finetune", "converted", *options, "--json", "--out", out) for out in ("unfinished", "fresh")
    )
    assert "Resuming after step 2" in caplog.text
    assert resumed["quality"]["divergence"] == pytest.approx(unbroken["quality"]["divergence"], 1e-3)


@pytest.mark.parametrize("version", range(2, STATE_VERSION + 1))
def test_a_stored_training_state_goes_on_with_its_own_part_of_large_data(run, caplog, monkeypatch, version):
    """objectives.json has the evaluations of an unbroken run, by the release that stored the state."""
    for folder in ("training-v1", f"training-v{version}"):
        shutil.copytree(STORED / folder, ".", dirs_exist_ok=True)
    monkeypatch.setattr(reading, "WHOLE", 500)
    monkeypatch.setattr(calibration, "_HELD_OUT_PREDICTIONS", 16)
    options = "--data text.txt --teacher original --max-steps 4 --batch-tokens 16 --learning-rate 0.01 --json"
    evaluations = run("finetune", "converted", *options.split(), "--out", "unfinished")["training"][0]["evaluations"]
    wanted = json.loads(Path("objectives.json").read_text(encoding="utf-8"))
    assert "Resuming after step 2" in caplog.text
    assert [each["objective"] for each in evaluations] == pytest.approx(wanted, 1e-3)


def test_the_present_format_is_stored_with_every_mixer_and_core():
    layers = [layer for folder in FOLDERS for layer in read_report(Source(str(folder)))["layers"]]
    assert FOLDERS[-1].parent.name == f"v{FORMAT_VERSION}"
    assert {(layer["mixer"], layer["core"]) for layer in layers} >= {*MIXERS_AND_CORES}


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: f"{folder.parent.name}-{folder.name}")
def test_its_recipe_means_what_it_meant(folder):
    now, then = read_recipe(str(folder)).to_json(), read_report(Source(str(folder)))["recipe"]
    for found, stored in [*zip(now.pop("rules"), then.pop("rules"), strict=True), (now, then)]:
        assert {name: found[name] for name in stored} == stored


def test_trellis_codes_are_stored_at_every_rate_and_with_tails():
    """So that no change to a rate's lookup tables goes unnoticed."""
    tensors = load_file(STORED / "v4/trellis/model.safetensors")
    assert {rate for name in tensors if name.endswith(".rates") for rate in tensors[name].tolist()} == {*RATES}
    assert all(tensors[f"transformer.{name}.core.tail"].numel() for name in ("wte.table", "h.0.mlp.c_fc"))


def store(folder, recipe):
    """One block, with a different core in each of its four layers, or all quantized, with outliers and mixers."""
    width, inner = (32, 28) if folder.name.endswith("trellis") else (16, 24)
    model = build(
        "gpt2", hidden_size=width, num_hidden_layers=1, n_inner=inner, vocab_size=16, max_position_embeddings=8
    )
    layers = zip(("c_attn", "attn.c_proj", "c_fc", "mlp.c_proj"), CORES, strict=False)
    rules = "".join(f"\n  - {{targets: {name}, core: '{core}'}}" for name, core in layers)
    for matrix in (model.transformer.wte.weight, model.transformer.h[0].mlp.c_fc.weight) if "bits" in recipe else ():
        matrix.data[3, 5] = 2
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "recipe.yaml").write_text(recipe if "{" in recipe else f"{recipe}\nrules:{rules}")
        report = structsurgeon.convert(model, patch=scratch)
    if "bits" in recipe and (mixer := MIXERS.get(report["recipe"]["mixer"])):  # None pays in so small a model.
        table, layer = model.transformer.wte.table, model.transformer.h[0].mlp.c_fc
        table.in_mixer, layer.in_mixer = mixer.factors(width, 2), mixer.factors(width, 2)
        layer.out_mixer = None if layer.core.format.has_own_mixer else mixer.factors(inner, 2)
    if "insert" not in recipe:
        model.transformer.h[0].mlp.c_fc.add_low_rank(torch.zeros(inner, 2), torch.zeros(2, width))
    save(folder, model, report, ids=torch.arange(16).view(2, 8))


def store_trellis(folder):
    """Rows of many sizes take every rate, and one large channel in a layer's inputs gives it a tail."""
    model = build("gpt2", hidden_size=64, num_hidden_layers=1, n_inner=200, vocab_size=40, max_position_embeddings=8)
    block, words = model.transformer.h[0], Tokenizer(models.WordLevel({str(at): at for at in range(40)}, "0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    block.mlp.c_fc.weight.data *= torch.logspace(-2, 1, 200)[torch.randperm(200)]
    norms = block.ln_2, model.transformer.ln_f
    for norm in norms:
        norm.weight.data[3] = 50
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="0")
    report = structsurgeon.convert(model, tokenizer=tokenizer, effort="fast")
    for norm in norms:  # Or float32 would not give the outputs.
        norm.weight.data[3] = 1
    save(folder, model, report, ids=torch.arange(40).view(5, 8))


def store_experts(folder):
    """One of the four matrices stays dense."""
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": 16}
    model = build("mixtral", num_local_experts=2, **sizes)
    report = structsurgeon.convert(model, bits=6, targets="experts", exclude="experts.1.down")
    save(folder, model, report, ids=torch.arange(16).view(2, 8))


def store_convolutions(folder):
    model = build("convnext", hidden_sizes=[8, 16])
    save(folder, model, structsurgeon.convert(model, bits=6, targets="convolutions"), pixels=torch.randn(1, 3, 8, 8))


def save(folder, model, report, **inputs):
    save_checkpoint(shake(model, 0.2), None, report, folder)
    for name in ("README.md", "layers.svg", "generation_config.json"):
        (folder / name).unlink(missing_ok=True)
    logits = model.double()(*(each.double() if each.is_floating_point() else each for each in inputs.values())).logits
    save_file({**inputs, "logits": logits.detach().float()}, folder / "outputs.safetensors")


if __name__ == "__main__":
    makers = {name: functools.partial(store, recipe=recipe) for name, recipe in RECIPES.items()}
    makers |= {"trellis": store_trellis, "experts": store_experts, "convolutions": store_convolutions}
    for name, make in makers.items():
        if not any(folder.name == name for folder in FOLDERS):
            make(Path(__file__).parents[1] / sys.argv[1] / name)
