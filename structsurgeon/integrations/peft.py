"""Patch the private functions by which PEFT finds and adapts linear layers.

Each function imports PEFT itself, since importing PEFT imports their caller.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

from ..errors import UserError
from .guard import private

_FIND = "_maybe_include_all_linear_layers"
_BERTS_EMBEDDING = "embeddings.word_embeddings"
_private = functools.partial(private, "peft", feature="Adapting a converted model")


def extend_peft(lora_layers: dict[type, type], with_our_targets: Callable[..., Any]) -> None:
    """`lora_layers` has the LoRA class for each of our modules.

    `with_our_targets(find, config, model)` runs in place of PEFT's `find(config, model)`, which expands "all-linear".
    If PEFT lacks a name, it refuses models that have our modules: it would skip those in silence.
    """
    from peft import LoraConfig, LoraModel
    from peft.tuners import tuners_utils

    try:
        create, find = _private(LoraModel, "_create_new_module"), _private(tuners_utils, _FIND)
        _private(LoraConfig(), "_custom_modules")
    except UserError as error:
        _refuse(tuners_utils.BaseTuner, tuple(lora_layers), str(error))
        return
    LoraModel._create_new_module = staticmethod(functools.partial(_create_knowing, lora_layers, create))
    for name, module in [*sys.modules.items()]:  # Several of PEFT's modules have imported it by name.
        if name.startswith("peft.") and _FIND in vars(module):
            setattr(module, _FIND, functools.partial(with_our_targets, find))


def around_prompt_setup(embedding_of: Callable[[Any, Any], Any]) -> None:
    """Prompt learning embeds with `embedding_of(config, model)`, unless that is None.

    PEFT takes the first parameter with a row for each token, but first asks for the module that BERT has there.
    """
    from peft import PeftModel

    if (setup := getattr(PeftModel, "_setup_prompt_encoder", None)) is None:
        return

    @functools.wraps(setup)
    def knowing(adapted: Any, adapter_name: str) -> None:
        model, find = adapted.base_model, adapted.base_model.get_submodule
        if (embedding := embedding_of(adapted.peft_config[adapter_name], model)) is None:
            return setup(adapted, adapter_name)
        with patch.object(model, "get_submodule", lambda name: embedding if name == _BERTS_EMBEDDING else find(name)):
            return setup(adapted, adapter_name)

    PeftModel._setup_prompt_encoder = knowing


def may_adapt(config: Any, model: Any, name: str) -> bool:
    """State-space models read some layers' weights and never call them, so PEFT refuses those."""
    from peft.tuners import tuners_utils

    check = _private(tuners_utils, "_check_lora_target_modules_mamba")
    try:
        check(config, model, name.rpartition(".")[2])
    except ValueError:
        return False
    return True


def _create_knowing(ours: dict[type, type], create: Any, config: Any, *args: Any, **kwargs: Any) -> Any:
    """A user's own registration comes first. PEFT saves none with an adapter, so this is done at each use."""
    with patch.object(config, "_custom_modules", ours | (config._custom_modules or {})):
        return create(config, *args, **kwargs)


def _refuse(tuner_class: Any, ours: tuple[type, ...], message: str) -> None:
    inject = tuner_class.inject_adapter

    @functools.wraps(inject)
    def refusing(tuner: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        if any(isinstance(module, ours) for module in model.modules()):
            raise UserError(message)
        return inject(tuner, model, *args, **kwargs)

    tuner_class.inject_adapter = refusing
