"""The lengths at which an export is checked. A trace records one path, and a model may take another on more tokens."""

import re

from transformers import PreTrainedConfig, PreTrainedModel

from ...data.tasks.text import longest_input

SHORT = 8  # It is not the length that is traced.
_LONG = 256  # Every model is checked here, whatever its config says. No length goes further than this past a threshold.
_THRESHOLD = re.compile(r"window|chunk|block_size|index_topk|floor|local_att|radius|relative|position_buckets|seq_len")


def lengths_to_check(model: PreTrainedModel) -> list[int]:
    """In rising order. Each is far enough past its threshold for the other path to change many tokens."""
    if model.main_input_name != "input_ids":
        return [SHORT]
    longest = longest_input(model)
    past = (each + min(each, _LONG) + 3 for each in _thresholds(model.config.get_text_config()) if 1 < each < longest)
    return sorted({min(length, longest) for length in (SHORT, _LONG, *past)})


def _thresholds(config: PreTrainedConfig) -> list[int]:
    """Of sliding, chunked and sparse attention, of relative positions, and of rotary ones that switch their scale."""
    settings = config.to_dict()
    found = [value for name, value in settings.items() if _THRESHOLD.search(name)]
    if "num_random_blocks" in settings:  # BigBird attends to all tokens, unless there are more than its blocks hold.
        found.append((5 + 2 * settings["num_random_blocks"]) * settings["block_size"])
    rotary = settings.get("rope_parameters") or {}
    for each in (rotary, *rotary.values()):  # There may be one for each type of layer.
        if isinstance(each, dict) and each.get("rope_type") == "longrope":
            found.append(each["original_max_position_embeddings"])
    return [each for value in found for each in (value if isinstance(value, list) else [value]) if type(each) is int]
