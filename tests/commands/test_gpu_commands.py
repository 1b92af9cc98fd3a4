"""The commands on a GPU, against the same work on the CPU."""

import copy

import pytest
import torch
from accelerate.state import AcceleratorState
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, CompileConfig

import structsurgeon
from structsurgeon.registry import MIXERS

from ..pipeline.test_families import FIXTURES
from ..tiny import build, dense_equivalent, example, outputs, processor_for, reads

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU"),
    pytest.mark.usefixtures("float_activations"),
]

CUDA = ("--device", "cuda")
TRAINING = ("--max-steps", 8, "--batch-tokens", 128, "--learning-rate", 2e-3, "--evaluations", 2, "--task-weight", 0.5)


@pytest.fixture(autouse=True)
def fresh_accelerate():
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture(params=[("--keep", "0.3"), ("--bits", "3.5"), ("--bits", "3.5", "--core", "low-bit")], ids=" ".join)
def converted(request, run, source, text_file):
    run("convert", source, "--data", text_file, *request.param, "--out", "converted")
    return "converted"


def load(folder, **options):
    return AutoModelForCausalLM.from_pretrained(folder, **options)


@torch.no_grad()
def gpu_outputs(model):
    result = model.cuda()(**{name: value.cuda() for name, value in example(model).items()})
    return result.get("pooler_output", result.get("logits", result[0])).cpu()


@pytest.mark.parametrize(
    "options",
    [
        *(("--mixer", mixer, "--keep", "0.5") for mixer in MIXERS),
        *(("--mixer", mixer, "--core", "diagonal") for mixer in MIXERS),
        *(("--mixer", mixer, "--insert", "before-mlp") for mixer in MIXERS),
        ("--mixer", "capacitance", "--insert", "sequence"),
        ("--mixer", "sprugnoli", "--insert", "sequence"),
        ("--core", "2:4"),
        ("--core", "lu"),
        ("--keep", "0.5", "--effort", "best"),
        ("--keep", "0.5", "--stream"),
        ("--core", "low-bit"),
        ("--bits", "4"),
        ("--bits", "4", "--stream"),
        ("--bits", "4", "--effort", "best"),
    ],
    ids=" ".join,
)
def test_a_conversion_is_as_good_as_on_the_cpu(run, source, text_file, options):
    command = ("convert", source, "--data", text_file, *options, "--json")
    found, wanted = run(*command, *CUDA, "--out", "gpu"), run(*command, "--out", "cpu")
    assert found["bytes"]["after"] == pytest.approx(wanted["bytes"]["after"], rel=0.05)
    assert found["quality"]["divergence"] == pytest.approx(wanted["quality"]["divergence"], rel=0.2, abs=1e-5)
    assert_close(gpu_outputs(load("gpu")), outputs(load("gpu")), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("options", [("--keep", "0.5"), ("--keep", "0.5", "--stream"), ("--bits", "4")], ids=" ".join)
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_a_conversion_with_no_data_keeps_its_dtype_and_generates(run, source, dtype, options):
    report = run("convert", source, "--dtype", dtype, *options, *CUDA, "--out", "out", "--json")
    assert report["speed"]["device"] == "cuda" and 0 < report["quality"]["divergence"] < 0.2
    model = load("out").cuda()
    assert model.dtype == getattr(torch, dtype)
    assert model.generate(example(model)["input_ids"].cuda(), min_new_tokens=4, max_new_tokens=4).shape == (2, 16)


def test_a_search_meets_its_limit(run, source, text_file):
    quality = run("convert", source, "--data", text_file, "--max-perplexity-ratio", 1.02, *CUDA, "--json")["quality"]
    assert quality["after"] <= 1.02 * quality["before"]


@pytest.mark.parametrize("size", [{"keep": 0.5}, {"bits": 5}], ids=str)
@pytest.mark.parametrize("family", ["llama", "mixtral", "bert", "t5", "vit", "whisper", "llava"])
def test_a_model_on_the_gpu_converts_in_place(family, size, request, tokenizer):
    original = build(family)
    model, data = copy.deepcopy(original).cuda(), request.getfixturevalue(FIXTURES[reads(original)])
    structsurgeon.convert(model, data=data, tokenizer=processor_for(model, tokenizer), **size)
    assert all(tensor.is_cuda for tensor in model.state_dict().values())
    found = gpu_outputs(model)
    assert_close(found, outputs(dense_equivalent(original, model.cpu())), atol=5e-3, rtol=5e-3)


def test_evaluate_agrees_with_the_cpu(run, converted, source, text_file):
    command = ("evaluate", converted, "--data", text_file, "--against", source, "--json")
    found, wanted = run(*command, *CUDA), run(*command)
    assert found["value"] == pytest.approx(wanted["value"], rel=1e-3)
    assert found["against"]["divergence"] == pytest.approx(wanted["against"]["divergence"], rel=1e-2)


def test_bench_counts_the_gpus_memory(run, converted):
    result = run("bench", converted, *CUDA, "--json")
    assert result["speed"]["device"] == "cuda"
    assert result["memory"]["device_peak"]["after"] > result["memory"]["weights"]["after"]


@pytest.mark.parametrize(
    "options",
    [
        ("--method", "full"),
        ("--method", "mixers"),
        ("--method", "lora"),
        ("--mixed-precision", "fp16"),
        ("--mixed-precision", "bf16"),
        ("--gradient-checkpointing",),
    ],
    ids=" ".join,
)
def test_finetune_lowers_its_objective(run, converted, text_file, options):
    report = run("finetune", converted, "--data", text_file, "--out", "out", *TRAINING, *options, *CUDA, "--json")
    objectives = [evaluation["objective"] for evaluation in report["training"][-1]["evaluations"]]
    assert objectives[-1] < objectives[0]
    assert (outputs(load("out")) - outputs(load(converted))).abs().max() > 0.01


def test_export_gives_the_same_model(run, converted):
    run("export", converted, "--out", "dense", *CUDA)
    assert_close(outputs(load("dense")), outputs(load(converted)), atol=1e-4, rtol=1e-4)


def test_generation_with_a_static_cache_compiles_and_agrees(converted):
    model = load(converted).cuda()
    ids, settings = example(model)["input_ids"].cuda(), {"min_new_tokens": 6, "max_new_tokens": 6, "do_sample": False}
    compiled = {"cache_implementation": "static", "compile_config": CompileConfig(fullgraph=True)}
    assert torch.equal(model.generate(ids, **settings, **compiled), model.generate(ids, **settings))
