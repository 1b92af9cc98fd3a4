"""Runs that meet other runs, or what those left behind; and the result in the dtype that it is saved in."""

import itertools
import os
import shutil
from pathlib import Path

import pytest
import torch

import structsurgeon
from structsurgeon.checkpoint.folder import claimed, staged, write_report
from structsurgeon.cli.main import main
from structsurgeon.data.corpus import Example
from structsurgeon.data.tasks import task_for
from structsurgeon.measure.saved_dtype import settle_dtype
from structsurgeon.pipeline import fitter
from structsurgeon.recipes.training import Options
from structsurgeon.training import batches

from ..tiny import build, example

STORED = Path(__file__).parents[1] / "stored"
pytestmark = pytest.mark.usefixtures("fresh_accelerate")


def test_a_second_writer_is_refused(run, source, checkpoint, text_file, tmp_path):
    with claimed(tmp_path / "out", False, 0, source="elsewhere"):
        for command in (["convert", source], ["export", checkpoint], ["finetune", checkpoint, "--data", text_file]):
            assert "Another run" in run(*command, "--out", "out", status=2)
    assert not os.listdir()


def write_checkpoint(out, names, overwrite):
    with claimed(out, overwrite, 0, source="elsewhere"), staged(out) as folder:
        for name in ["config.json", *names]:
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(names[0])
            (folder / name).chmod(0o600)
        write_report(folder, {"recipe": {}})


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_run_that_stops_at_any_of_its_last_renames_can_be_repeated(tmp_path, monkeypatch, overwrite):
    def stopping(operation, left):
        def stop_or_go(*arguments, **options):
            if not next(left):
                raise KeyboardInterrupt
            return operation(*arguments, **options)

        return stop_or_go

    for steps in range(7 if overwrite else 4):  # Three files go, if there are any, and four come.
        out, left = tmp_path / str(steps), itertools.count(steps, -1)
        if overwrite:
            write_checkpoint(out, ["README.md", "old/weights"], False)
            (out / "notes").write_text("mine")
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            for name in ("unlink", "replace"):
                patch.setattr(Path, name, stopping(getattr(Path, name), left))
            write_checkpoint(out, ["new/weights", "README.md"], overwrite)
        write_checkpoint(out, ["new/weights", "README.md"], overwrite)
        assert sorted(os.listdir(out)) == ["README.md", "config.json", "new", *["notes"] * overwrite, "report.json"]
        assert (out / "new/weights").stat().st_mode == (out / "report.json").stat().st_mode


def test_an_unfinished_training_does_not_lift_the_guard(run, checkpoint, text_file, tmp_path):
    shutil.copytree(checkpoint, shutil.copytree(STORED / "training-v1/unfinished", "out"), dirs_exist_ok=True)
    assert "already holds" in run("finetune", checkpoint, "--data", text_file, "--out", "out", status=2)


@pytest.mark.parametrize("cache", ["out", "out/cache"])
def test_work_that_is_lost_or_damaged_is_made_again(run, source, checkpoint, text_file, monkeypatch, cache):
    command = ("convert", source, "--data", text_file, "--effort", "fast", "--keep", 0.3, "--cache", cache)
    fit_target, calls = fitter.Fitter.fit, itertools.count()

    def harmful(*arguments, **options):
        match next(calls), cache:
            case 5, _:
                raise KeyboardInterrupt
            case 6, "out":
                shutil.rmtree(next(Path(cache).glob("statistics-*")))
            case 6, _:
                for file in (*Path(cache).glob("*/*h.1.mlp.c_proj.inputs"), *Path("out").glob(".converting/fitted/*")):
                    os.truncate(file, 100)
        return fit_target(*arguments, **options)

    monkeypatch.setattr(fitter.Fitter, "fit", harmful)
    run(*command, "--out", "out", status=130)
    run(*command, "--out", "out")
    assert Path("out/model.safetensors").read_bytes() == (checkpoint / "model.safetensors").read_bytes()


def test_a_short_run_tokenizes_little_of_much_data_from_all_over_it(tokenizer, text, monkeypatch):
    monkeypatch.setattr(batches, "_PART", 2000)
    task, lines = task_for(build("bert-encoder"), tokenizer), [Example(line) for line in text.splitlines()]
    parts = batches.parts_of_epochs(task, lines, Options(max_steps=1))
    wanted, drawn = tokenizer([line.text for line in lines]).input_ids, []
    while len(drawn) < len(wanted):
        part = [row for batch in next(parts) for row in batch.inputs["input_ids"].tolist()]
        assert len(part) < len(wanted) / 5 and max(map(wanted.index, part)) - min(map(wanted.index, part)) > 200
        drawn += part
    assert sorted(drawn) == sorted(wanted)


def near_overflow(peak):
    """A float16 model whose first hidden layer has about this value everywhere, which does nothing in float32."""
    model = build("gpt2", num_hidden_layers=1, activation_function="relu")
    mlp = model.transformer.h[0].mlp
    mlp.c_fc.weight.data *= peak
    mlp.c_fc.bias.data += peak
    mlp.c_proj.weight.data /= peak
    return model.half()


def test_a_float16_model_is_refused_only_if_it_overflows_in_float16(text, tokenizer):
    report = structsurgeon.convert(model := near_overflow(1), data=[text], tokenizer=tokenizer)
    assert model(**example(model)).logits.isfinite().all() and report["quality"]["after"] < 1000
    assert not any("float16" in warning for warning in report["warnings"])
    with pytest.raises(structsurgeon.UserError, match=r"overflow.*--dtype float32"):
        structsurgeon.convert(model := near_overflow(60_000), data=[text], tokenizer=tokenizer)
    assert not any(isinstance(module, structsurgeon.StructuredLinear) for module in model.modules())
    structsurgeon.convert(model.float(), data=[text], tokenizer=tokenizer)
    assert model(**example(model)).logits.isfinite().all()


@pytest.mark.parametrize(("peak", "dtype"), [(1, torch.float16), (60_000, torch.float32)])
def test_a_trained_model_that_overflows_in_float16_becomes_float32(tokenizer, peak, dtype):
    task = task_for(model := near_overflow(peak), tokenizer)
    warnings = settle_dtype(model, task, [task.batch(example(model)["input_ids"])])
    assert model.dtype == dtype and model(**example(model)).logits.isfinite().all()
    assert ["overflows" in warning for warning in warnings] == [True] * (dtype == torch.float32)


def test_nothing_steers_the_terminal(run, source, text_file, capsys):
    hostile = "\x1b[2J\x9b\u202e"
    assert hostile[0] not in run("convert", source, "--data", f"./{hostile}.txt", status=2)
    build("bert-encoder").save_pretrained(hostile)
    assert main(["convert", hostile, "--insert", "before-mlp", "--out", f"{hostile}-out"]) == 0
    out, err = capsys.readouterr()
    assert "no tokenizer" in err and not {*hostile[-2:]} & {*out, *err, *Path(f"{hostile}-out/README.md").read_text()}
