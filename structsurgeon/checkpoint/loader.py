"""Teach `from_pretrained` and `save_pretrained` our format.

A checkpoint's `quantization_config` describes each replaced layer. transformers hands the empty model to the
quantizer of that name before it loads any weights, whatever the architecture, and ours swaps the layers in.
"""

import functools
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ..errors import UserError
from ..integrations.transformers import around_key_check
from ..mixers.base import AnyMixer
from ..mixers.structure import Structure
from ..models.health import require_finite
from ..models.lowered import Lowered
from ..models.walk import enclosing_block
from ..nn.embedding import EmbeddingMatrix, EmbeddingReader, StructuredEmbedding, embedding_readers
from ..nn.linear import StructuredLinear
from ..registry import METHOD, WIDEST
from ..report.schema import Report
from ..surgery.insertion import CHILD, Insertion, insert, insertion_of
from ..surgery.lowering import lower
from ..surgery.swap import guards, swap
from ..surgery.ties import release_ties
from .stub import forget_stub

PreTrainedModel = Any  # transformers imports this module, through the package's hook, before it defines that class.

# Version 2 adds the low-bit core and quantized embeddings, 3 convolutions and experts, and 4 the trellis core.
FORMAT_VERSION = 4


@register_quantization_config(METHOD)
class SurgeryConfig(QuantizationConfigMixin):
    def __init__(self, format_version: int = FORMAT_VERSION, **fields: Any) -> None:
        if format_version not in range(1, FORMAT_VERSION + 1):
            raise UserError(
                f"This checkpoint has format version {format_version}, and this structsurgeon reads "
                f"versions up to {FORMAT_VERSION}. Upgrade structsurgeon."
            )
        self.quant_method, self.format_version = METHOD, format_version
        self.source: str | None = fields.get("source")
        self.recipe: dict[str, Any] = fields.get("recipe", {})
        self.layers: dict[str, Any] = fields.get("layers", {})
        self.lowered: list[str] = fields.get("lowered", [])
        self.insertions: dict[str, Any] = fields.get("insertions", {})
        self.guard: str | None = fields.get("guard")

    def describe(self, model: nn.Module) -> None:
        """Record the model's layers and insertions as they are now."""
        modules = list(model.named_modules())
        self.layers = {name: module.describe() for name, module in modules if type(module) is StructuredLinear}
        matrices = {name: module.table for name, module in modules if isinstance(module, EmbeddingReader)}
        for name, matrix in matrices.items():
            if f"{name}.table" in dict(modules):
                readers = [other for other, each in matrices.items() if each is matrix]
                alike = (other for other, each in modules if _is_embedding_or_head(each, matrix.weight.shape))
                self.layers[name] = {
                    **matrix.describe(),
                    "readers": readers,
                    "untied": [each for each in alike if each not in readers],
                }
        self.lowered = [name for name, module in modules if isinstance(module, Lowered)]
        self.format_version = FORMAT_VERSION
        self.insertions = {
            name.removesuffix(f".{CHILD}"): module.mixer.describe()
            for name, module in modules
            if isinstance(module, Insertion)
        }
        self.guard = None
        if self.insertions and not self.layers:
            host = next(iter(self.insertions))
            block = enclosing_block(model, host) or host
            own = [entry for entry in model.get_submodule(block).named_parameters(block) if CHILD not in entry[0]]
            self.guard = min(own, key=lambda entry: entry[1].numel())[0]


@register_quantizer(METHOD)
class SurgeryLoader(HfQuantizer):
    """The two `_process_model` methods are the ones that transformers documents for a quantizer to define."""

    requires_calibration = True
    is_trainable = True
    is_qat_trainable = True
    is_compileable = True
    report: Report | None = None  # These two are set on a model that was converted in this process.
    processor: Any = None

    def is_serializable(self, *args: Any, **kwargs: Any) -> bool:
        return True

    def _process_model_before_weight_loading(self, model: PreTrainedModel, **kwargs: Any) -> None:
        config = self.quantization_config
        with _declared():
            lowered = {name: lower(model, name) for name in _located(model, dict.fromkeys(config.lowered))}
            swap(model, lowered)
            layers, declared = dict[str, nn.Module](), _located(model, config.layers)
            for name, saved in declared.items():
                layers |= _rebuilt(model, name, saved)
            hosts = _located(model, config.insertions)
            insertions = {name: _reinserted(model, name, saved) for name, saved in hosts.items()}
            swap(model, layers)
            release_ties(model)
            insert(model, insertions)
            for module, name in self._guard(model):
                setattr(module, name, nn.Parameter(module.get_parameter(name)[..., None]))
        names = {
            *guards(model),
            *(f"{name}.weight" for name, layer in layers.items() if isinstance(layer, EmbeddingReader)),
        }
        replaced = {rf"(^|\.){re.escape(_without_prefix(model, name))}$" for name in names}
        is_guard = re.compile("|".join(replaced) or "$^").search

        def require_complete(loading_info: Any, strike_out: Callable[[Any], None]) -> None:
            """transformers fills a tensor that the file lacks with uninitialized memory, and only warns."""
            ours = (*(f"{name}." for name in (*declared, *lowered)), *(f"{name}.{CHILD}." for name in hosts))
            if absent := sorted(k for k in loading_info.missing_and_mismatched() if k.startswith(ours)):
                loading_info.mismatched_keys.clear()  # Or transformers would advise to ignore them.
                raise UserError(f"The checkpoint is damaged: {absent[0]} is missing, or has the wrong shape.")
            # Before the class strikes out what it expects: GPT-2's `attn.bias` also matches a layer's `c_attn.bias`.
            loading_info.unexpected_keys = {key for key in loading_info.unexpected_keys if not is_guard(key)}
            inside = tuple(_without_prefix(model, name) for name in ours)
            if surplus := [
                key for key in loading_info.unexpected_keys if _without_prefix(model, key).startswith(inside)
            ]:
                raise UserError(f"The checkpoint is damaged: its config has no place for {min(surplus)}.")
            strike_out(loading_info)
            # Only a model of another class has tensors, such as a new head's, that the file need not hold.
            if loading_info.missing_keys and type(model).__name__ in (model.config.architectures or ()):
                raise UserError(f"The checkpoint is damaged: {min(loading_info.missing_keys)} is missing.")

        around_key_check(model, require_complete)

    def _process_model_after_weight_loading(self, model: PreTrainedModel, **kwargs: Any) -> None:
        forget_stub(model.config)
        model.is_quantized = False  # Otherwise .half() and .float() refuse.
        model.push_to_hub = functools.partial(_push_to_hub, model)
        for module, name in self._guard(model):
            if (guard := module.get_parameter(name)).is_meta:
                raise UserError("The first block that holds an inserted mixer cannot be offloaded.")
            guard.data = guard.data[..., 0]
        for name, module in model.named_modules():
            if isinstance(module, StructuredEmbedding) and any(each.is_meta for each in module.table.parameters()):
                raise UserError(f"A quantized embedding cannot be offloaded. Give {name} a device in `device_map`.")
            if isinstance(module, Structure) and not any(tensor.is_meta for tensor in module.state_dict().values()):
                try:
                    module.check()
                except UserError as error:
                    raise UserError(f"The checkpoint is damaged: in {name}, {error}.") from None
        require_finite(model, "The checkpoint")

    def get_state_dict_and_metadata(self, model: PreTrainedModel) -> tuple[dict[str, Tensor], dict[str, str]]:
        """Add an empty tensor for each replaced weight or, where nothing is replaced, an axis to one small tensor.

        Without this package, transformers skips the unknown method with a warning, and would leave the replaced
        layers random and the insertions out. A tensor of the wrong shape makes it raise instead.
        """
        config, state = self.quantization_config, model.state_dict()
        config.describe(model)
        model.config.quantization_config = config
        if config.guard:
            state[config.guard] = state[config.guard][..., None]
        return {**state, **guards(model)}, {}

    def _guard(self, model: PreTrainedModel) -> list[tuple[nn.Module, str]]:
        """The module and the name of the tensor that is saved with an extra axis, if there is one."""
        owner, _, name = (self.quantization_config.guard or "").rpartition(".")
        return [(model.get_submodule(found), name) for found in _located(model, {owner: None} if owner else {})]


def mark_converted(model: PreTrainedModel, report: Report, processor: Any) -> None:
    """Make `save_pretrained` write a checkpoint that loads again, and `push_to_hub` upload all of it."""
    config = SurgeryConfig(recipe=report["recipe"], source=report["source"])
    config.describe(model)
    model.config.quantization_config = config
    model.hf_quantizer = SurgeryLoader(config)
    model.hf_quantizer.report, model.hf_quantizer.processor = report, processor
    model.push_to_hub = functools.partial(_push_to_hub, model)


def unmark_converted(model: PreTrainedModel) -> None:
    """Make `save_pretrained` write a plain checkpoint."""
    del model.hf_quantizer, model.config.quantization_config, model.push_to_hub


def _push_to_hub(model: PreTrainedModel, repo_id: str, **options: Any) -> Any:
    from .hub import push_model  # It needs transformers' models.

    return push_model(model, repo_id, **options)


@contextmanager
def _declared() -> Iterator[None]:
    try:
        yield
    except (UserError, AttributeError, KeyError, TypeError, ValueError, RuntimeError) as error:
        cause = str(error) if isinstance(error, UserError) else f"its description of a layer is malformed ({error!r})"
        raise UserError(f"The checkpoint's config cannot be used: {cause.rstrip('.')}.") from None


def _rebuilt(model: PreTrainedModel, name: str, saved: dict[str, Any]) -> dict[str, nn.Module]:
    """The declared sizes are compared with the model's before anything of those sizes is built."""
    module, core = model.get_submodule(name), saved["core"]
    rows, columns = module.weight.shape[:: -1 if saved["transposed"] else 1]
    features = [(saved[side] or {}).get("width", own) for side, own in (("out_mixer", rows), ("in_mixer", columns))]
    fits = [core["out_features"], core["in_features"]] == features == [rows, columns]
    if not (fits and core.get("kept", 0) <= rows * columns and 0 <= saved["low_rank"] <= WIDEST):
        raise UserError(f"it declares sizes for {name} that do not fit that {rows} x {columns} layer")
    if isinstance(module, nn.Linear | Conv1D) and saved["transposed"] != isinstance(module, Conv1D):
        raise UserError(f"it is wrong about whether {name} is transposed")
    if "readers" not in saved:
        return {name: StructuredLinear.rebuild(saved)}
    # This class may tie a head to the embedding that the saved one did not have. One that was saved untied stays so.
    ties = [{each.removesuffix(".weight") for each in pair} for pair in model.all_tied_weights_keys.items()]
    names = {name, *_located(model, dict.fromkeys(saved["readers"]))}
    names = names.union(*(pair for pair in ties if pair & names))
    names -= _located(model, dict.fromkeys(saved.get("untied", ()))).keys() - {name}
    readers = {each: model.get_submodule(each) for each in (name, *sorted(names - {name}))}
    if not all(_is_embedding_or_head(each, (rows, columns)) for each in readers.values()):
        raise UserError(f"not all layers that share the weight of {name} are {rows} x {columns} embeddings or heads")
    return embedding_readers(readers, EmbeddingMatrix.rebuild(saved))


def _is_embedding_or_head(module: nn.Module, shape: Sequence[int]) -> bool:
    return isinstance(module, nn.Embedding | nn.Linear | EmbeddingReader) and module.weight.shape == shape


def _reinserted(model: PreTrainedModel, name: str, saved: dict[str, Any]) -> Insertion:
    if not any(saved["width"] in parameter.shape for parameter in model.get_submodule(name).parameters()):
        raise UserError(f"it declares a width of {saved['width']:,} for the mixer at {name}, which has no such width")
    return insertion_of(AnyMixer.rebuild(saved))


def _without_prefix(model: PreTrainedModel, name: str) -> str:
    return name.removeprefix(f"{model.base_model_prefix}.")


def _located(model: PreTrainedModel, saved: dict[str, Any]) -> dict[str, Any]:
    """`saved` under the names of this model, whose class may have another head than the saved one, or none."""
    names, found = {name for name, _ in model.named_modules()}, {}
    for name, entry in saved.items():
        candidates = (name, _without_prefix(model, name), f"{model.base_model_prefix}.{name}")
        if here := next((candidate for candidate in candidates if candidate in names), None):
            found[here] = entry
        elif type(model).__name__ in (model.config.architectures or ()):
            raise UserError(f"The checkpoint names the layer {name}, which {type(model).__name__} does not have.")
    return found
