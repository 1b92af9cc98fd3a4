"""A library that renames a private name loses us only the feature that needs it."""

import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
import torch
import transformers
from peft.tuners import tuners_utils
from sacrebleu.metrics.base import Metric

from structsurgeon import UserError
from structsurgeon.checkpoint.size import size_of
from structsurgeon.data.tasks.generated import Written, chrf, word_error_rate
from structsurgeon.measure.timing import compiling
from structsurgeon.models.source import Source
from structsurgeon.training.lora import add_adapter

from ..tiny import build

CHECKPOINT = Path(__file__).parents[1] / "stored/v1/bidiag"
PEFT_NAMES = ["_create_new_module", "_maybe_include_all_linear_layers", "_custom_modules"]

# Each round imports a PEFT in whose source one name is changed throughout.
WITH_RENAMED = """
import sys
from importlib.machinery import SourceFileLoader

import structsurgeon

def renaming(loader, module, get_code=SourceFileLoader.get_code):
    if module.startswith("peft") and name in (source := loader.get_source(module)):
        return compile(source.replace(name, "_renamed"), loader.path, "exec")
    return get_code(loader, module)

SourceFileLoader.get_code = renaming
for name in sys.argv[2:]:
    for module in [each for each in sys.modules if each.split(".")[0] == "peft" or each.endswith("training.lora")]:
        del sys.modules[module]
    import peft
    from transformers import AutoModelForCausalLM, GPT2Config, GPT2LMHeadModel, Trainer

    ordinary = GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=8))
    print(len(peft.get_peft_model(ordinary, peft.LoraConfig(target_modules="all-linear")).targeted_module_names))
    converted = AutoModelForCausalLM.from_pretrained(sys.argv[1])
    try:
        peft.get_peft_model(converted, peft.LoraConfig(target_modules="all-linear"))
    except structsurgeon.UserError as error:
        print(error)
"""


def lacking(library, name):
    return pytest.raises(UserError, match=f"`{name}`, which {library} {version(library)} does not have. Upgrade")


def test_a_peft_with_other_names_adapts_ordinary_models_and_refuses_converted_ones():
    done = subprocess.run([sys.executable, "-c", WITH_RENAMED, CHECKPOINT, *PEFT_NAMES], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    lines = done.stdout.splitlines()
    assert lines[::2] == ["4"] * len(PEFT_NAMES)
    for name, line in zip(PEFT_NAMES, lines[1::2], strict=True):
        assert line.startswith(f"Adapting a converted model needs `{name}`, which peft {version('peft')} does not")


def test_a_missing_check_is_not_taken_for_a_refused_layer(monkeypatch):
    monkeypatch.delattr(tuners_utils, "_check_lora_target_modules_mamba")
    with lacking("peft", "_check_lora_target_modules_mamba"):
        add_adapter(Source(str(CHECKPOINT)).model(), 2)


def test_a_checkpoint_is_not_loaded_unchecked(monkeypatch):
    monkeypatch.delattr(transformers.PreTrainedModel, "_adjust_missing_and_unexpected_keys")
    with lacking("transformers", "_adjust_missing_and_unexpected_keys"):
        transformers.AutoModelForCausalLM.from_pretrained(CHECKPOINT)


def test_a_checkpoint_runs_without_the_names_of_other_features(monkeypatch):
    ids = torch.arange(8)[None]
    expected = Source(str(CHECKPOINT)).model()(ids).logits
    monkeypatch.delattr(transformers.CompileConfig, "_compile_all_devices")
    monkeypatch.delattr("transformers.core_model_loading.revert_weight_conversion")
    with lacking("transformers", "_compile_all_devices"):
        compiling()
    with lacking("transformers", "revert_weight_conversion"):
        size_of(build("gpt2"))
    assert Source(str(CHECKPOINT)).model()(ids).logits.equal(expected)


def test_only_chrf_needs_sacrebleu(monkeypatch):
    monkeypatch.delattr(Metric, "_extract_corpus_statistics")
    written = [Written("a cat", "a dog")]
    with lacking("sacrebleu", "_extract_corpus_statistics"):
        chrf(written, None)
    assert len(word_error_rate(written, None)) == 1
