import json
from pathlib import Path

import pytest
from safetensors.torch import load_file
from torch.testing import assert_close

import structsurgeon

from ..surgery.test_insertion import as_if_trained
from ..tiny import build, outputs


@pytest.mark.usefixtures("float_activations")
@pytest.mark.parametrize("options", [{}, {"mixer": "capacitance", "keep": 0.5}, {"insert": "before-mlp"}], ids=str)
@pytest.mark.parametrize("family", ["gpt2", "llama", "neox", "t5", "vit"])
def test_the_export_has_the_originals_layout_and_the_checkpoints_outputs(run, family, options):
    model = build(family)
    model.save_pretrained("original")
    structsurgeon.convert(model, **options)
    as_if_trained(model).save_pretrained("converted")
    run("export", "converted", "--out", "dense")
    layouts = [{n: t.shape for n, t in load_file(f"{f}/model.safetensors").items()} for f in ("original", "dense")]
    assert layouts[0] == layouts[1]
    assert "quantization_config" not in json.loads(Path("dense/config.json").read_text())
    assert_close(outputs(type(model).from_pretrained("dense")), outputs(model), atol=1e-4, rtol=1e-4)


def test_the_export_scores_as_its_source(run, checkpoint, text_file):
    report = run("export", checkpoint, "--out", "dense", "--json")
    assert report["values"]["after"] == report["values"]["before"]
    assert "import structsurgeon" not in Path("dense/README.md").read_text()
    against = run("evaluate", "dense", "--data", text_file, "--against", checkpoint, "--json")["against"]
    assert abs(against["difference"]) < 1e-5 * against["value"]


def test_a_sequence_mixer_is_refused(run):
    model = build("gpt2")
    structsurgeon.convert(model, "sprugnoli", insert="sequence")
    model.save_pretrained("converted")
    assert "along the sequence" in run("export", "converted", "--out", "dense", status=2)
    assert not Path("dense").exists()
