"""Convolutions. torch's own are the oracle."""

import copy
import math
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers as tf
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

import structsurgeon
from structsurgeon.checkpoint.loader import unmark_converted
from structsurgeon.data.tasks import Batch, Outputs
from structsurgeon.models.convolutions import LoweredConvolution
from structsurgeon.recipes.recipe import Recipe
from structsurgeon.solvers.statistics import Statistics
from structsurgeon.surgery.densify import densify
from structsurgeon.surgery.plan import make_plan

from ..observing import observe
from ..tiny import build, dense_equivalent, outputs, processor_for, same_weights

pytestmark = pytest.mark.usefixtures("float_activations")


def resnet():
    torch.manual_seed(0)
    config = tf.ResNetConfig(embedding_size=16, hidden_sizes=[64, 96], depths=[1, 1], num_labels=2)
    return tf.ResNetForImageClassification(config).eval()


@pytest.mark.parametrize(
    "settings",
    [
        {"kernel_size": (1, 1), "stride": 2, "bias": False},
        {"kernel_size": (3, 2), "stride": (2, 1), "padding": (1, 2), "dilation": (1, 3)},
        {"kernel_size": (4, 3), "padding": "same", "padding_mode": "reflect"},
        {"kernel_size": (4, 4), "stride": 4, "padding": "valid"},
        {"kernel_size": (3,), "stride": 2, "padding": 2, "dilation": 2, "padding_mode": "circular"},
        {"kernel_size": (2, 3, 3), "stride": (2, 1, 3), "padding": 1, "padding_mode": "replicate"},
    ],
)
def test_lowering_changes_no_output_layout_or_gradient(settings):
    axes = len(settings["kernel_size"])
    convolution = getattr(nn, f"Conv{axes}d")(5, 6, **settings)
    lowered, x = LoweredConvolution(convolution), torch.randn(2, 5, *(9, 11, 10)[:axes], requires_grad=True)
    assert_close(lowered(x), convolution(x), check_stride=True)
    assert_close(lowered(x[0]), convolution(x[0]))
    assert_close(
        *(torch.autograd.grad(each(x).square().sum(), x) for each in (lowered, convolution)), atol=1e-4, rtol=0
    )
    if axes == 2:
        x = x.contiguous(memory_format=torch.channels_last)
        assert_close(lowered(x), convolution(x), check_stride=True)
    assert torch.equal(lowered.weight + 0, convolution.weight) and torch.equal(lowered.dense()(x), convolution(x))


@pytest.mark.parametrize("options", [{"bits": 4}, {"core": "low-bit"}, {"keep": 0.5, "targets": "convolutions"}])
def test_they_equal_their_dense_equivalent_reload_and_export(options, image_folder, tmp_path):
    original = resnet()
    model = copy.deepcopy(original)
    report = structsurgeon.convert(model, data=image_folder, tokenizer=processor_for(model, None), **options)
    expected = {
        name: [each.out_channels, each.in_channels * math.prod(each.kernel_size)]
        for name, each in original.named_modules()
        if isinstance(each, nn.Conv2d) and ("keep" not in options or each.kernel_size == (1, 1))
    }
    assert {layer["name"]: layer["shape"] for layer in report["layers"]} == expected
    assert report["recipe"]["core"] in {layer["core"] for layer in report["layers"]}
    assert not any("never reached" in warning for warning in report["warnings"])
    dense = dense_equivalent(original, model)
    assert_close(outputs(model), outputs(dense), atol=1e-4, rtol=1e-4)

    model.save_pretrained(tmp_path)
    loaded, loading = type(model).from_pretrained(tmp_path, output_loading_info=True)
    assert not any(loading.values()) and torch.equal(outputs(loaded), outputs(model))
    assert same_weights(tf.AutoModel.from_pretrained(tmp_path), model.resnet)
    assert loaded.config.quantization_config.format_version == 4
    original.config.save_pretrained(tmp_path)  # As transformers sees it without this package.
    with pytest.raises(RuntimeError, match="mismatched"):
        type(model).from_pretrained(tmp_path)

    unmark_converted(loaded)
    densify(loaded)
    assert same_weights(loaded, dense) and str(loaded) == str(original)


def test_calibration_sees_the_patches_and_each_images_mean_patch(tmp_path):
    model, pixels = resnet().requires_grad_(False), torch.randn(3, 3, 16, 16) + torch.randn(3, 3, 1, 1)
    slot, statistics = make_plan(model, Recipe.of(bits=4)).targets[0].slot, Statistics(tmp_path)
    task = SimpleNamespace(run=lambda model, _: Outputs(model(pixels).logits, True))
    observe(model, [slot], task, [Batch({"input_ids": pixels})], statistics)
    patches = nn.functional.unfold(pixels, 7, padding=3, stride=2).unflatten(1, (3, 49)).transpose(1, 2).flatten(1, 2)
    moments = statistics.moments(slot.name, slot.weight.shape)
    assert_close(moments.inputs, patches.transpose(0, 1).flatten(1).cov(correction=0), atol=1e-4, rtol=1e-4)
    assert_close(moments.firsts, patches.mean(2))


def test_a_parent_that_reads_the_weights_dtype_builds_no_kernel(monkeypatch):
    model = build("vit")
    structsurgeon.convert(model, bits=4, targets="convolutions")
    monkeypatch.setattr(LoweredConvolution, "kernel", None)
    assert model.vit.embeddings.patch_embeddings.projection.weight.shape == (32, 3, 8, 8)
    assert outputs(model.bfloat16()).dtype == torch.bfloat16


def test_what_stays_is_listed_with_its_reason():
    class Standardized(nn.Conv2d):
        def forward(self, x):
            return self._conv_forward(x, self.weight / self.weight.std(), self.bias)

    model = build("vit")
    others = {
        "a grouped or depthwise convolution": nn.Conv2d(32, 32, 3, groups=2),
        "a transposed convolution": nn.ConvTranspose2d(32, 32, 2),
        "Standardized does more than a convolution does": Standardized(32, 32, 1),
        "a weight that is computed from others, as by weight normalisation": nn.utils.parametrizations.weight_norm(
            nn.Conv1d(32, 32, 3)
        ),
        "its weight has under 8 rows or columns": nn.Conv2d(32, 3, 3),
    }
    model.others = nn.ModuleList([*others.values(), nn.Conv2d(32, 32, 1)])
    plan = make_plan(model, Recipe.of(bits=4))
    assert others.keys() <= {entry.reason for entry in plan.skipped} and plan.targets[-1].slot.name == "others.5"

    for targets in [(), ("*",)]:  # These chose no convolution before there were any to choose.
        reasons = {entry.name: entry.reason for entry in make_plan(model, Recipe.of(keep=0.5, targets=targets)).skipped}
        assert "--targets convolutions" in reasons["others.5"]
        assert "only --bits" in reasons["vit.embeddings.patch_embeddings.projection"]
    assert [target.slot.name for target in make_plan(model, Recipe.of(keep=0.5, targets=("others.*",))).targets] == [
        "others.5"
    ]


@pytest.mark.parametrize("targets", [(), ("layer.1.convolution",)])
def test_keep_says_what_would_convert_a_model_of_convolutions(targets):
    with pytest.raises(structsurgeon.UserError, match=r"Nothing is left .* --bits"):
        make_plan(resnet(), Recipe.of(keep=0.5, targets=targets))


def test_the_commands(run, image_folder):
    model = resnet()
    model.save_pretrained("source")
    processor_for(model, None).save_pretrained("source")
    report = run("convert", "source", "--size=40kB", "--data", image_folder, "--stream", "--out=small", "--json")
    assert 0.98 * 40e3 <= Path("small/model.safetensors").stat().st_size <= 40e3
    foretold = run("inspect", "source", "--size=40kB", "--json")
    assert [layer["name"] for layer in foretold["layers"]] == [layer["name"] for layer in report["layers"]]
    compared = run("evaluate", "small", "--against=source", "--data", image_folder, "--json")
    assert 0 < compared["against"]["divergence"] < 0.1
    options = ("--method=lora", "--max-steps=2", "--task-weight=1", "--learning-rate=0.01", "--json")
    tuned = run("finetune", "small", "--data", image_folder, "--out=tuned", *options)
    assert load_file("tuned/model.safetensors")[f"{report['layers'][0]['name']}.linear.low_rank.up"].any()
    assert all(after["bits"] > before["bits"] for before, after in zip(report["layers"], tuned["layers"], strict=True))
    run("export", "tuned", "--out=dense")
    assert_close(*(outputs(type(model).from_pretrained(each)) for each in ("dense", "tuned")), atol=1e-4, rtol=1e-4)
