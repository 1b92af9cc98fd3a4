import html
import json
import shlex
import shutil

import pytest
import torch
import transformers
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from safetensors.torch import load_file, save_file

from structsurgeon.checkpoint import save
from structsurgeon.cli.screens import bench_table
from structsurgeon.models.source import Source
from structsurgeon.report.card import model_card

from ..tiny import build


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.is_file()}


def test_convert_writes_a_checkpoint_that_its_report_describes(run, source, text_file, tmp_path):
    untouched = contents(source)
    report, out = run("convert", source, "--keep", 0.5, "--data", text_file, "--json"), tmp_path / "tiny-bidiag"
    assert report == json.loads((out / "report.json").read_text())
    assert report["files"] == sorted(contents(out)) and contents(source) == untouched
    for moment, folder in (("before", source), ("after", out)):
        weights = folder / "model.safetensors"
        values = sum(tensor.numel() for tensor in load_file(weights).values() if tensor.is_floating_point())
        assert report["values"][moment] == values
        assert report["bytes"][moment] == pytest.approx(weights.stat().st_size, abs=64 * (moment == "before"))
    assert report["targeted_values"]["after"] * 2 == report["targeted_values"]["before"]
    assert {"name", "shape", "mixer", "depth", "core", "values", "error"} <= report["layers"][0].keys()
    assert f"{report['values']['after']:,}" in ModelCard.load(out / "README.md").text

    planned = run("inspect", source, "--keep", 0.5, "--json")
    assert all(planned[key] == report[key] for key in ("values", "targeted_values", "skipped"))


def test_bench_shows_times_memory_and_the_limit(run, each_checkpoint, source):
    result = run("bench", each_checkpoint, "--json")
    assert result["speed"].keys() >= {"prompt", "token", "batch"} and result["memory"]["peak"]["after"] > 0
    for moment, folder in (("before", source), ("after", each_checkpoint)):
        tensors = load_file(folder / "model.safetensors")
        size = sum(tensor.nbytes for tensor in tensors.values())
        assert result["memory"]["weights"][moment] == size
        positions = sum(tensor.nbytes for name, tensor in tensors.items() if ".wpe." in name)
        assert result["limit"]["bytes"][moment] == size - positions
    result["speed"] |= {"prompt": {"before": 3, "after": 2}, "token": {"before": 1, "after": 2}}
    assert "1.50x faster" in bench_table(result) and "2.00x SLOWER" in bench_table(result)
    assert result["path"] == "plain" and "head size are not multiples of 16" in bench_table(result)


def test_the_next_command_generates_text(run, source, text_file):
    screen = run("convert", source, "--data", text_file, "--exclude", "wpe", "--out", "it's $HOME")
    assert all(word in screen for word in ("Perplexity", "KL divergence", "Before", "After", "The mixer", "Skipped"))
    program, *arguments = shlex.split(screen.splitlines()[-1])
    assert (program, *arguments) == ("structsurgeon", "run", "it's $HOME")
    assert run(*arguments, "--json")["turns"][0]["answers"][0]


def test_inspect_needs_only_the_config_of_a_70b_model(run, tmp_path):
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 8}
    config = transformers.LlamaConfig(
        num_hidden_layers=80, dtype="bfloat16", architectures=["LlamaForCausalLM"], **sizes
    )
    config.save_pretrained(tmp_path)
    report = run("inspect", tmp_path, "--keep", 0.5, "--json")
    assert report["values"]["before"] == 68_976_648_192
    assert report["bytes"]["before"] == pytest.approx(2 * 68_976_648_192)
    assert report["targeted_values"]["after"] == 80 * 8192 * (2 * 8192 + 2 * 1024 + 3 * 28672) // 2
    assert run("inspect", tmp_path, "--json")["bytes"]["after"] == pytest.approx(68_976_648_192 / 2, 1e-3)


@pytest.mark.parametrize(
    ("options", "heading", "count"),
    [
        ([], "singular", 2),
        (["--mixer", "bidiag", "--keep", 0.5], "minors", 4),
        (["--mixer", "vardim", "--core", "diagonal"], "sign", 4),
        (["--mixer", "capacitance", "--insert", "sequence"], "effective", 1),
        (["--mixer", "sprugnoli", "--core", "lu"], "involution", 4),
    ],
)
def test_diagnose_prints_each_mixer(run, source, text_file, options, heading, count):
    run("convert", source, "--data", text_file, "--out", "out", *options)
    assert len(run("inspect", "out", "--diagnose", "--targets", "h.1.mlp.*", "--json")["mixers"]) == count
    assert heading in run("inspect", "out", "--diagnose", "--targets", "h.1.mlp.*")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--mixer", "bidaig"], "Did you mean bidiag"),
        (["--keep", "50"], "fraction"),
        (["--keep", "nan"], "fraction"),
        (["--core", "2:4", "--keep", "0.3"], "always keeps 0.5"),
        (["--targets", "c_fx"], "Did you mean c_fc"),
        (["--data", "absent.txt"], "No such file"),
        (["--device", "abacus"], "--device abacus"),
        (["--out", "."], "holds other files"),
        (["--out", ".", "--overwrite"], "holds other files"),
        (["--out", "notes"], "is a file"),
        (["--out", "notes/below"], "Cannot write"),
    ],
)
def test_mistakes_are_refused_before_the_weights_are_read(run, source, tmp_path, monkeypatch, options, message):
    (tmp_path / "notes").write_text("mine")
    monkeypatch.delattr(Source, "model_and_leftovers")
    assert message in run("convert", source, *options, status=2)
    assert contents(tmp_path) == {"notes": b"mine"}


def test_what_is_not_a_model_is_refused(run, source, tmp_path):
    assert "no folder" in run("convert", "./absent", status=2)
    assert "no config.json" in run("convert", tmp_path, status=2)
    assert "Cannot open the model" in run("inspect", "not/a/hub/id", status=2)
    assert "converted checkpoint" in run("inspect", source, "--diagnose", status=2)


def test_odd_source_files_are_reported_as_they_are(run, source, text_file, tmp_path):
    folder = shutil.copytree(source, tmp_path / "odd")
    tensors = {name: tensor.half() for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file({**tensors, "pooler.weight": torch.zeros(2)}, folder / "model.safetensors", {"format": "pt"})
    report = run("convert", "odd", "--data", text_file, "--json")
    assert report["bytes"]["before"] == (folder / "model.safetensors").stat().st_size
    assert "pooler.weight" in report["warnings"][-1] and report["source"] == str(folder)

    config = json.loads((folder / "config.json").read_text())
    for change, message in [
        ({"architectures": None}, "would lose"),
        ({"n_embd": 64}, "shapes"),
        ({"n_layer": "2"}, "n_layer"),
    ]:
        (folder / "config.json").write_text(json.dumps(config | change))
        assert message in run("convert", "odd", "--out", "other", status=2)


def test_overwrite_replaces_only_our_files_and_only_on_success(run, source, text_file, tmp_path, monkeypatch):
    command, out = ("convert", source, "--data", text_file, "--out", "out", "--json"), tmp_path / "out"
    run(*command)
    (out / "notes").write_text("mine")
    assert "--overwrite" in run(*command, status=2)
    run(*command, "--overwrite", "--keep", "0.3")
    kept = contents(out)
    assert kept["notes"] == b"mine" and json.loads(kept["report.json"])["recipe"]["keep"] == 0.3

    def full_disk(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(save, "write_report", full_disk)
    assert "No space left" in run(*command, "--overwrite", status=2)
    assert contents(out) == kept
    run(*command, "--out", "fresh", status=2)
    assert [path.name for path in tmp_path.glob("fresh/*")] == [".converting"]


def test_overwrite_keeps_a_card_that_the_user_rewrote(run, checkpoint, source, tmp_path):
    (shutil.copytree(checkpoint, tmp_path / "out") / "README.md").write_text("mine")
    assert "was edited" in run("convert", source, "--out", "out", "--overwrite", status=2)


def test_a_speech_model_with_no_tokenizer_converts(run, audio_folder):
    build("wavlm").save_pretrained("speech")
    transformers.Wav2Vec2FeatureExtractor().save_pretrained("speech")
    assert "preprocessor_config.json" in run("convert", "speech", "--data", audio_folder, "--json")["files"]


def test_a_models_output_stays_text_in_the_card(run, source, text_file, tmp_path):
    report = run("convert", source, "--data", text_file, "--json")
    report["samples"]["after"] = "\x1b[2J\n````\n<script>"
    report["warnings"] = [hostile := "<b>a</b> [b](c) *d* `e` &amp; https://f.example www.g.example | \\"]
    card = model_card(report, tmp_path / "tiny-bidiag", "name")
    assert "\x1b" not in card and "<script>" in card.split("`````")[1]
    page = MarkdownIt().enable("table").render(card.partition("\n---\n")[2])
    assert f"<li>Warning: {html.escape(hostile)}</li>" in page and "<h1>name</h1>" in page and "<td>Perplexity" in page
    assert str(source.parent) not in card
