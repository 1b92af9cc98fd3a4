import pytest
import torch

from structsurgeon import UserError
from structsurgeon.recipes.recipe import Recipe
from structsurgeon.surgery.plan import make_plan

from ..tiny import build


def chosen(family, **options):
    return [target.slot.name for target in make_plan(build(family), Recipe.of(**{"keep": 0.5, **options})).targets]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"targets": ("c_fc",)}, ["0.mlp.c_fc", "1.mlp.c_fc"]),
        ({"targets": ("*.h.1.*",), "exclude": ("mlp",)}, ["1.attn.c_attn", "1.attn.c_proj"]),
        ({"targets": ("attention",), "exclude": ("c_attn", "h.0.*")}, ["1.attn.c_proj"]),
        ({"targets": ("transformer.h.0.mlp.c_proj",)}, ["0.mlp.c_proj"]),
    ],
)
def test_patterns(options, expected):
    assert chosen("gpt2", **options) == [f"transformer.h.{name}" for name in expected]


@pytest.mark.parametrize(
    ("family", "attention", "mlp"), [("gpt2", 4, 4), ("llama", 8, 6), ("opt", 8, 4), ("bert", 8, 4), ("t5", 24, 8)]
)
def test_roles_split_the_blocks(family, attention, mlp):
    assert len(chosen(family, targets=("attention",))) == attention
    assert len(chosen(family, targets=("mlp",))) == mlp
    assert len(chosen(family)) == attention + mlp


def test_skips_come_with_reasons_and_leave_no_matrix_out():
    model = build("mixtral")
    plan = make_plan(model, Recipe.of(keep=0.5))
    reasons = {entry.name: entry.reason for entry in plan.skipped}
    assert reasons["lm_head"] == "outside the repeated blocks"
    assert "fused experts" in reasons["model.layers.0.mlp.experts.down_proj"]
    listed = sum(entry.values for entry in plan.skipped) + sum(t.slot.weight.numel() for t in plan.targets)
    assert listed == sum(parameter.numel() for parameter in model.parameters() if parameter.ndim > 1)


def test_a_subclass_that_does_more_is_skipped():
    class Scaled(torch.nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    model = build("falcon")
    model.transformer.h[0].mlp.dense_h_to_4h = Scaled(32, 128)
    plan = make_plan(model, Recipe.of(keep=0.5))
    assert len(plan.targets) == 7 and "Scaled does more than a Linear does" in [entry.reason for entry in plan.skipped]


def test_a_weight_shared_between_blocks_is_skipped():
    model = build("llama")
    model.model.layers[1].mlp.up_proj.weight = model.model.layers[0].mlp.up_proj.weight
    tied = [entry.name for entry in make_plan(model, Recipe.of(keep=0.5)).skipped if "tied" in entry.reason]
    assert tied == [f"model.layers.{at}.mlp.up_proj" for at in (0, 1)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"targets": ("c_fx",)}, "Did you mean c_fc"),
        ({"targets": ("fc",)}, "matches no layer"),
        ({"exclude": ("atention",)}, "Did you mean attention"),
        ({"targets": ("lm_head",)}, "lm_head: its weight is tied"),
        ({"keep": 0.001}, "too few parameters"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(UserError, match=message):
        chosen("gpt2", **options)
