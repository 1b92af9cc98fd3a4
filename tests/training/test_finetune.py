import copy
import json
import os
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers
from accelerate import FullyShardedDataParallelPlugin
from safetensors.torch import load_file
from torch.testing import assert_close

import structsurgeon
from structsurgeon.commands import finetune
from structsurgeon.data.reading import read_corpus
from structsurgeon.data.tasks import task_for
from structsurgeon.models.source import Source
from structsurgeon.recipes.training import Options
from structsurgeon.training import batches, loop
from structsurgeon.training.objective import Objective
from structsurgeon.training.sharding import shard

from ..tiny import build, example, outputs

SCRIPTS = Path(__file__).parents[2] / "scripts"
SHORT = ("--max-steps", 8, "--batch-tokens", 128, "--learning-rate", 2e-3, "--evaluations", 2, "--device", "cpu")
# A random model's perplexity moves by chance as it nears its teacher, and a state where it rose is not kept.
LEARNING = (*SHORT, "--task-weight", 0.5)


pytestmark = pytest.mark.usefixtures("fresh_accelerate")


def weights(folder):
    return load_file(Path(folder, "model.safetensors"))


def objectives(report):
    return [evaluation["objective"] for evaluation in report["training"][-1]["evaluations"]]


@pytest.mark.parametrize(
    ("method", "trained"), [("full", {"core", "mixer", "bias", "ln_"}), ("mixers", {"mixer", "bias", "ln_"})]
)
def test_methods_train_what_they_say_and_do_not_grow(run, checkpoint, text_file, method, trained):
    report = run("finetune", checkpoint, "--data", text_file, "--out", "out", "--method", method, *LEARNING, "--json")
    assert objectives(report)[-1] < objectives(report)[0] and len(objectives(report)) == 3
    before, after = weights(checkpoint), weights("out")
    for name, tensor in before.items():
        should = tensor.is_floating_point() and any(word in name for word in trained)
        assert should != torch.equal(tensor, after[name]), name
    assert report["bytes"]["after"] == (checkpoint / "model.safetensors").stat().st_size
    assert sorted(os.listdir("out")) == report["files"]


def test_lora_saves_reloads_and_merges_with_its_effect(run, checkpoint, text_file):
    report = run("finetune", checkpoint, "--data", text_file, "--out", "out", "--method", "lora", *LEARNING, "--json")
    merged, base = Source("out").model(), Source(str(checkpoint)).model()
    start = outputs(base)
    assert report["values"]["after"] == merged.num_parameters() > base.num_parameters()
    assert (outputs(merged) - start).abs().max() > 0.01
    adapted = peft.PeftModel.from_pretrained(base, "out/adapter")
    assert_close(outputs(adapted), outputs(merged), atol=1e-4, rtol=1e-4)
    assert_close(outputs(adapted.merge_and_unload()), outputs(merged), atol=1e-4, rtol=1e-4)
    run("export", "out", "--out", "dense")
    assert_close(outputs(Source("dense").model()), outputs(merged), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("family", "data", "metric", "weight"),
    [
        ("bert", "text_file", "perplexity", 0),
        ("bert-encoder", "text_file", "similarity", 0),
        ("bert-classifier", "text_file", "agreement", 0),
        ("bert-classifier", "labelled_file", "accuracy", 0.5),
        ("t5", "text_file", "perplexity", 0),
        ("t5", "labelled_file", "perplexity", 0.5),
        ("vit", "image_folder", "accuracy", 0.5),
    ],
)
def test_every_kind_of_model_learns(run, request, tokenizer, family, data, metric, weight):
    data, processor = request.getfixturevalue(data), transformers.ViTImageProcessorPil(size={"height": 16, "width": 16})
    build(family, **({} if family == "t5" else {"initializer_range": 0.2})).save_pretrained("original")
    (processor if family == "vit" else tokenizer).save_pretrained("original")
    run("convert", "original", "--data", data, "--keep", 0.2, "--out", "small")
    longer = *SHORT, "--batch-tokens", 512, "--max-steps", 16
    report = run("finetune", "small", "--data", data, "--out", "out", *longer, "--json")
    assert (report["quality"]["metric"], report["training"][0]["options"]["task_weight"]) == (metric, weight)
    assert min(objectives(report)) < objectives(report)[0]


def test_a_run_that_only_does_harm_hands_back_its_start(run, checkpoint, text_file):
    screen = run("finetune", checkpoint, "--data", text_file, "--out", "out", *SHORT, "--learning-rate", 1)
    assert "the start was kept" in screen
    assert_close(weights("out"), weights(checkpoint), atol=0, rtol=0)


def test_a_loss_that_is_not_finite_stops_the_run(run, checkpoint, text_file):
    error = run("finetune", checkpoint, "--data", text_file, "--out", "out", *SHORT, "--learning-rate", 1e30, status=2)
    assert "not finite at step 2" in error and "--learning-rate" in error
    assert not Path("out/config.json").exists()


@pytest.mark.parametrize("method", ["full", "lora"])
def test_a_killed_run_resumes_to_the_same_weights(run, checkpoint, text_file, monkeypatch, method):
    command = (
        "finetune",
        checkpoint,
        "--data",
        text_file,
        *LEARNING,
        "--method",
        method,
        "--batch-tokens",
        1024,
        "--json",
    )
    unbroken = run(*command, "--out", "unbroken")
    assert unbroken["training"][0]["tokens"] > 2 * 5000  # Past the end of the first pass over the data.
    monkeypatch.setattr(loop, "_SECONDS_BETWEEN_SAVES", 0)
    step, taken = loop.Loop._step, []

    def dying_step(self, *arguments):
        taken.append(self.position.step)
        loss = step(self, *arguments)
        if len(taken) in (1, 4, 8):
            raise KeyboardInterrupt
        return loss

    def die(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(loop.Loop, "_step", dying_step)
    for _ in range(3):
        run(*command, "--out", "broken", status=130)
    assert "other options" in run(*command, "--out", "broken", "--seed", 1, status=2)
    with monkeypatch.context() as patch:
        patch.setattr(finetune, "_save", die)
        run(*command, "--out", "broken", status=130)
    resumed = run(*command, "--out", "broken")
    assert taken == [0, 0, 1, 2, 2, 3, 4, 5, 5, 6, 7]
    assert objectives(resumed) == objectives(unbroken)
    assert_close(weights("broken"), weights("unbroken"), atol=0, rtol=0)


def test_gradient_checkpointing_changes_nothing(run, checkpoint, text_file, monkeypatch):
    calls, forward = [], structsurgeon.StructuredLinear.forward
    monkeypatch.setattr(structsurgeon.StructuredLinear, "forward", lambda *given: calls.append(1) or forward(*given))
    run("finetune", checkpoint, "--data", text_file, "--out", "plain", *LEARNING)
    plain = len(calls)
    run("finetune", checkpoint, "--data", text_file, "--out", "again", *LEARNING, "--gradient-checkpointing")
    assert len(calls) > 2 * plain
    assert_close(weights("again"), weights("plain"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_reported_quality_is_that_of_the_saved_weights(run, tokenizer, text, text_file, dtype):
    """OPT's blocks would drop out in training mode, and bfloat16 loses small steps."""
    build("opt").to(dtype).save_pretrained("opt")
    tokenizer.save_pretrained("opt")
    Path("other.txt").write_text(text[:900], encoding="utf-8")
    run("convert", "opt", "--data", text_file, "--out", "small")
    options = ("--eval-data", "other.txt", "--task-weight", 1, "--gradient-checkpointing", "--json")
    report = run("finetune", "small", "--data", text_file, "--out", "out", *LEARNING, *options)
    assert report["quality"]["after"] == pytest.approx(run("evaluate", "out", "--data", "other.txt", "--json")["value"])


def test_each_pass_over_the_data_is_new(tokenizer, text):
    task = task_for(build("bert"), tokenizer)
    first, second = (batches.epoch(task, task.examples(read_corpus([text])), Options(), number) for number in (0, 1))
    assert not torch.equal(first[0].labels, second[0].labels)


def test_limits_and_mixed_precision(run, checkpoint, text_file):
    command = ("finetune", checkpoint, "--data", text_file, "--batch-tokens", 64, "--mixed-precision", "bf16", "--json")
    assert run(*command, "--out", "tokens", "--max-tokens", 600)["training"][0]["tokens"] == 512
    assert run(*command, "--out", "minutes", "--max-minutes", 1e-9)["training"][0]["steps"] == 1


def test_two_processes_give_the_weights_of_one(run, checkpoint, text_file):
    arguments = [checkpoint, "--data", text_file, *LEARNING, "--batches-per-step", 4, "--learning-rate", 5e-4, "--json"]
    run("finetune", *arguments, "--out", "one")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = [
        "--config_file",
        SCRIPTS / "accelerate/ddp-cpu.yaml",
        "--main_process_port",
        port,
        SCRIPTS / "finetune.py",
    ]
    command = [sys.executable, "-m", "accelerate.commands.launch", *launch, *arguments, "--out", "two"]
    result = subprocess.run([*map(str, command)], stdout=subprocess.PIPE, check=True, timeout=300)
    assert json.loads(result.stdout)["training"][0]["best_step"] == 8
    start, one, two = (torch.cat([t.flatten() for t in weights(f).values()]) for f in (checkpoint, "one", "two"))
    assert (two - one).norm() < 2e-3 * (one - start).norm()


@pytest.mark.parametrize(
    ("family", "options"), [*((family, {"keep": 0.5}) for family in ("bert", "vit", "t5")), ("bart", {"bits": 8})]
)
def test_a_sharded_student_gives_the_same_gradients(family, options):
    model = build(family)
    structsurgeon.convert(model, effort="fast", **options)
    whole, plugin = copy.deepcopy(model), FullyShardedDataParallelPlugin(fsdp_version=2)
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        shard(model, SimpleNamespace(state=SimpleNamespace(fsdp_plugin=plugin)))
        for each in (model, whole):
            each(**example(each)).logits.square().sum().backward()
        found = {name: each.grad.full_tensor() for name, each in model.named_parameters() if each.grad is not None}
    finally:
        torch.distributed.destroy_process_group()
    assert found and all(
        torch.allclose(each, whole.get_parameter(name).grad, atol=1e-4) for name, each in found.items()
    )


def test_penalties_enter_the_loss_once(tokenizer):
    model = build("gpt2")
    structsurgeon.convert(model, "capacitance", insert="sequence", targets="h.0.mlp.*")
    task = task_for(model, tokenizer)
    batch, coupling = task.batch(example(model)["input_ids"]), model.transformer.h[0].mlp.c_proj.inserted.mixer.coupling
    coupling.edge_logits.data += 9
    expected = model(**batch.inputs, labels=batch.inputs["input_ids"]).loss + coupling.penalty()
    assert_close(Objective(task, None, 1).loss(model, batch), expected)


def test_refusals(run, checkpoint, source, text_file):
    for model, options, message in [
        (source, [], "not a converted checkpoint"),
        (checkpoint, ["--out", checkpoint, "--overwrite"], "being read"),
        (checkpoint, ["--max-steps", 0], "above 0"),
        (checkpoint, ["--method", "lroa"], "Did you mean lora"),
        (checkpoint, ["--teacher", "./absent"], "teacher cannot be loaded"),
        (checkpoint, ["--log-with", "paper"], "installed trackers"),
    ]:
        assert message in run("finetune", model, "--data", text_file, "--out", "out", *options, status=2)
    assert not Path("out").exists()


def test_the_stock_trainer_trains_and_saves_a_converted_model(each_checkpoint, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(each_checkpoint)
    ids = example(model)["input_ids"]
    before = model(ids, labels=ids).loss
    arguments = transformers.TrainingArguments(tmp_path, max_steps=5, learning_rate=2e-3, use_cpu=True, report_to=[])
    transformers.Trainer(model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in ids]).train()
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-5")(ids, labels=ids).loss < before
