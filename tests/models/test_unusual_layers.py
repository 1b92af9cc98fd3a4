"""Other families' experts and convolutions are converted rightly, or left with their reason."""

import copy

import pytest
import torch
import transformers as tf

import structsurgeon
from structsurgeon.checkpoint.loader import unmark_converted
from structsurgeon.recipes.recipe import Recipe
from structsurgeon.surgery.densify import densify
from structsurgeon.surgery.plan import make_plan

from ..tiny import AUDIO, GROUPED, IDS, IMAGE, PAIRED, SIZES, dense_equivalent, same_weights

ONE = {"num_hidden_layers": 1}
TEXT = GROUPED | ONE | {"pad_token_id": 1, "head_dim": 8}
ROUTED = TEXT | {"n_routed_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 16}
STAGES = {"embedding_size": 16, "hidden_sizes": [32, 64], "depths": [1, 1]}
PIXELS, GROUPS, TRANSPOSED = (2, 3, 32, 32), "grouped or depthwise", "transposed"

# The class, its settings, the shape of its input unless that is text, and a reason that its report must give.
CONVERTED = [
    ("AriaTextForCausalLM", TEXT | {"moe_num_experts": 2}, None, ""),
    (
        "DeepseekV3ForCausalLM",
        {name: each for name, each in ROUTED.items() if name != "head_dim"}
        | {"num_key_value_heads": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 0}
        | dict.fromkeys(["kv_lora_rank", "q_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"], 16),
        None,
        "",
    ),
    ("GptOssForCausalLM", TEXT | {"num_local_experts": 2, "num_experts_per_tok": 1}, None, ""),
    ("GraniteMoeForCausalLM", TEXT | {"num_local_experts": 2}, None, ""),
    (
        "JambaForCausalLM",
        GROUPED | {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 2, "use_mamba_kernels": False},
        None,
        "",
    ),
    (
        "NemotronHForCausalLM",
        ROUTED
        | {
            "num_hidden_layers": 2,
            "layers_block_type": ["attention", "moe"],
            "moe_shared_expert_intermediate_size": 16,
        },
        None,
        "",
    ),
    ("OlmoeForCausalLM", TEXT | {"num_experts": 2, "num_experts_per_tok": 1}, None, ""),
    ("PhimoeForCausalLM", TEXT | {"num_local_experts": 3}, None, ""),
    (
        "DacModel",
        {"encoder_hidden_size": 8, "downsampling_ratios": [2], "decoder_hidden_size": 16, "n_codebooks": 1},
        (1, 1, 64),
        TRANSPOSED,
    ),
    (
        "DetrForObjectDetection",
        PAIRED | {"d_model": 32, "backbone_config": STAGES | {"model_type": "resnet"}},
        PIXELS,
        "",
    ),
    (
        "DPTForDepthEstimation",
        SIZES
        | {"image_size": 32, "patch_size": 8, "backbone_out_indices": [0, 1], "reassemble_factors": [2, 1]}
        | {"neck_hidden_sizes": [16, 16], "fusion_hidden_size": 16},
        PIXELS,
        TRANSPOSED,
    ),
    ("RegNetForImageClassification", STAGES | {"groups_width": 16}, PIXELS, GROUPS),
    (
        "SegformerForSemanticSegmentation",
        {"num_encoder_blocks": 1, "depths": [1], "hidden_sizes": [16], "sr_ratios": [2], "decoder_hidden_size": 16},
        PIXELS,
        GROUPS,
    ),
    (
        "Speech2TextModel",
        PAIRED | IDS | {"d_model": 32, "conv_channels": 32, "input_feat_per_channel": 16},
        (2, 20, 16),
        "",
    ),
    ("VideoMAEModel", IMAGE | ONE | {"num_frames": 2}, (1, 2, 3, 16, 16), ""),
    ("Wav2Vec2ConformerModel", SIZES | ONE | AUDIO, (2, 3200), "weight normalisation"),
]


def build(name, settings):
    torch.manual_seed(0)
    model_class = getattr(tf, name)
    return model_class(model_class.config_class(**copy.deepcopy(settings))).eval()


@pytest.mark.usefixtures("float_activations")
@pytest.mark.parametrize(("name", "settings", "shape", "reason"), CONVERTED, ids=[each[0] for each in CONVERTED])
@torch.no_grad()
def test_it_equals_its_dense_equivalent_reloads_and_exports(name, settings, shape, reason, tmp_path):
    original = build(name, settings)
    model, ids = copy.deepcopy(original), torch.randint(3, 100, (2, 12))
    x, more = torch.randn(shape) if shape else ids, {"decoder_input_ids": ids} if "Speech2Text" in name else {}
    targets = "convolutions" if shape else "experts"
    report = structsurgeon.convert(model, bits=6, targets=targets)
    assert reason in " ".join(entry["reason"] for entry in report["skipped"])
    model.save_pretrained(tmp_path)
    loaded, loading = type(model).from_pretrained(tmp_path, output_loading_info=True)
    assert not any(loading.values())

    dense = dense_equivalent(original, model)
    expected, before, after = (each(x, **more)[0] for each in (dense, original, loaded))
    assert (after - expected).norm() < 0.01 * (before - expected).norm()
    unmark_converted(loaded)
    densify(loaded)
    loaded.save_pretrained(tmp_path / "dense")
    assert same_weights(type(model).from_pretrained(tmp_path / "dense"), dense)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("Llama4ForCausalLM", TEXT | {"num_local_experts": 2}),
        ("JetMoeForCausalLM", ONE | {"hidden_size": 32, "num_local_experts": 2}),
        ("DbrxForCausalLM", {"n_layers": 1, "attn_config": {"rope_theta": 1e4}}),
    ],
)
def test_experts_in_a_layout_of_their_own_are_listed(name, settings):
    with torch.device("meta"):
        model = build(name, settings)
    listed = {each.name for each in make_plan(model, Recipe.of(bits=6)).skipped if "layout of" in each.reason}
    parts = ("feed_forward.experts.", "put_linear.", "ffn.experts.")
    assert listed
    assert listed == {
        name.removesuffix(".weight") for name, _ in model.named_parameters() if any(map(name.count, parts))
    }


@pytest.mark.parametrize(
    ("name", "reason"),
    [("BitModel", "does more than a convolution"), ("EncodecModel", "weight normalisation")],
)
def test_a_model_of_such_convolutions_alone_is_refused_with_the_reason(name, reason):
    with torch.device("meta"), pytest.raises(structsurgeon.UserError, match=f"Nothing is left .*{reason}"):
        make_plan(build(name, {}), Recipe.of(bits=4))
