"""Teach `from_pretrained` and `save_pretrained` our format.

A checkpoint's `quantization_config` describes each replaced layer. transformers hands the empty model to the
quantizer of that name before it loads any weights, whatever the architecture, and ours swaps the layers in.
"""

import copy
import functools
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ..errors import UserError
from ..integrations.pytorch import unwrapped_modules
from ..integrations.transformers import around_key_check, around_saving
from ..mixers.base import AnyMixer
from ..mixers.structure import Structure
from ..models.health import require_finite
from ..models.lowered import Lowered
from ..models.walk import enclosing_block
from ..nn.embedding import EmbeddingMatrix, EmbeddingReader, StructuredEmbedding, adopt_orphans, embedding_readers
from ..nn.lazy_weight import dropping_writes
from ..nn.linear import StructuredLinear
from ..registry import METHOD, WIDEST
from ..report.schema import Report
from ..surgery.insertion import CHILD, Insertion, insert, insertion_of
from ..surgery.lowering import lower
from ..surgery.swap import guards, swap
from ..surgery.ties import release_ties
from .completeness import require_complete
from .devices import buffers_to_parameters, parameters_to_buffers, require_unsharded
from .marks import remove_marks, writing_marks
from .names import Names, stored_names
from .stub import forget_stub
from .tensors import checksums, parameters_digest, tensors_to_save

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
        self.stored_names: dict[str, str] = fields.get("stored_names", {})
        if fields.get("is_part"):  # A sub-config's record stands for that of the whole model.
            self.is_part = True

    def describe(self, model: nn.Module) -> None:
        """Record the model's layers and insertions as they are now."""
        modules = list(unwrapped_modules(model))
        self.layers = {
            name: module.describe()
            for name, module in modules
            if isinstance(module, StructuredLinear) and not isinstance(module, EmbeddingMatrix)
        }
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
        heads = (each for layer in self.layers.values() for key in ("readers", "untied") for each in layer.get(key, ()))
        guard = [self.guard.rpartition(".")[0]] if self.guard else []
        self.stored_names = stored_names(model, [*self.layers, *heads, *self.lowered, *self.insertions, *guard])


@register_quantizer(METHOD)
class SurgeryLoader(HfQuantizer):
    """The two `_process_model` methods are the ones that transformers documents for a quantizer to define."""

    quantization_config: Any
    requires_calibration = True
    is_trainable = True
    is_qat_trainable = True
    is_compileable = True
    report: Report | None = None  # These three are set on a model that was converted in this process.
    measured: str | None = None  # the `parameters_digest` of the model that the report is of
    processor: Any = None
    given_state: dict[str, Tensor] | None = None  # what the running `save_pretrained` was called with

    def is_serializable(self, *args: Any, **kwargs: Any) -> bool:
        return True

    def update_attn_implementation(self, config: Any) -> Any:
        """The one hook that sees the config before transformers looks for the weight files."""
        require_unsharded(config)
        remove_marks(config)
        return config

    def _process_model_before_weight_loading(self, model: PreTrainedModel, **kwargs: Any) -> None:
        with _declared():
            files = kwargs.get("checkpoint_files")
            self._folder = Path(files[0]).parent if files else None
            if self._folder and hasattr(self.quantization_config, "is_part"):
                whole = json.loads((self._folder / "config.json").read_bytes())
                self.quantization_config = SurgeryConfig(**whole["quantization_config"])
            config = self.quantization_config
            names = Names(model, config.stored_names, self._folder)
            lowered = {name: lower(model, name) for name in names.located(dict.fromkeys(config.lowered))}
            swap(model, lowered)
            layers, declared = dict[str, nn.Module](), names.located(config.layers)
            for name, saved in declared.items():
                layers |= _rebuilt(names, name, saved)
            hosts = names.located(config.insertions)
            insertions = {name: _reinserted(model, name, saved) for name, saved in hosts.items()}
            swap(model, layers)
            release_ties(model)
            insert(model, insertions)
            for module, name in self._guard(names):
                setattr(module, name, nn.Parameter(module.get_parameter(name)[..., None]))
        self._buffers = buffers_to_parameters(model) if kwargs.get("device_map") else []
        model.initialize_weights = dropping_writes()(model.initialize_weights)
        readers = (f"{name}.weight" for name, layer in layers.items() if isinstance(layer, EmbeddingReader))
        ours = (*(f"{name}." for name in (*declared, *lowered)), *(f"{name}.{CHILD}." for name in hosts))
        around_key_check(model, functools.partial(require_complete, names, ours, {*guards(model), *readers}))

    def _process_model_after_weight_loading(self, model: PreTrainedModel, **kwargs: Any) -> None:
        del model.initialize_weights
        parameters_to_buffers(self._buffers)
        del self._buffers
        forget_stub(model.config)
        model.is_quantized = False  # Otherwise .half() and .float() refuse.
        _take_over_saving(model)
        for module, name in self._guard(Names(model, self.quantization_config.stored_names, self._folder)):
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

        A tool that skips our config would leave the replaced layers random and the insertions out. A tensor of the
        wrong shape makes it raise instead.
        """
        adopt_orphans(model)
        config, state = self.quantization_config, tensors_to_save(model, self.given_state)
        config.describe(model)
        for name, checksum in checksums(model, self.given_state or {}):
            config.layers[name]["core"]["checksum"] = checksum
        model.config.quantization_config = config
        if config.guard in state:
            state[config.guard] = state[config.guard][..., None]
        return {**state, **guards(model)}, {}

    def _guard(self, names: Names) -> list[tuple[nn.Module, str]]:
        """The module and the name of the tensor that is saved with an extra axis, if there is one."""
        owner, _, name = (self.quantization_config.guard or "").rpartition(".")
        return [(names.model.get_submodule(found), name) for found in names.located({owner: None} if owner else {})]


def mark_converted(model: PreTrainedModel, report: Report, processor: Any) -> None:
    """Make `save_pretrained` write a checkpoint that loads again, and `push_to_hub` upload all of it."""
    config = SurgeryConfig(recipe=report["recipe"], source=report["source"])
    config.describe(model)
    model.config.quantization_config = config
    model.hf_quantizer = SurgeryLoader(config)
    model.hf_quantizer.report, model.hf_quantizer.processor = report, processor
    model.hf_quantizer.measured = parameters_digest(model)
    _take_over_saving(model)


def unmark_converted(model: PreTrainedModel) -> None:
    """Make `save_pretrained` write a plain checkpoint."""
    del model.hf_quantizer, model.config.quantization_config, model.push_to_hub, model.save_pretrained
    for part in _inner_models(model):
        part.__dict__.pop("save_pretrained", None)


def _take_over_saving(model: PreTrainedModel) -> None:
    model.save_pretrained = functools.partial(_save_pretrained, model)
    model.push_to_hub = functools.partial(_push_to_hub, model)
    record = model.hf_quantizer.quantization_config
    for part in _inner_models(model):
        part.save_pretrained = functools.partial(_save_part, part, record.recipe, record.source)
    around_saving(_save_assembled)


def _inner_models(model: PreTrainedModel) -> list[PreTrainedModel]:
    """Such as the base model under a head, an encoder, or one tower."""
    return [part for part in model.modules() if part is not model and hasattr(part, "base_model_prefix")]


def _save_assembled(save: Callable[..., Any], model: PreTrainedModel, /, *args: Any, **options: Any) -> Any:
    """A model that was built around a converted one, as an encoder-decoder can be, has no quantizer of its own."""
    loaders = (getattr(part, "hf_quantizer", None) for part in _inner_models(model))
    inner = next((each.quantization_config for each in loaders if isinstance(each, SurgeryLoader)), None)
    if inner is None or getattr(model, "hf_quantizer", None):
        return save(model, *args, **options)
    return _save_part(model, inner.recipe, inner.source, *args, **options)


def _save_part(part: PreTrainedModel, recipe: dict[str, Any], source: str | None, *args: Any, **options: Any) -> None:
    """As a checkpoint of its own. Saving changes the config and who owns an embedding, so it is done on a copy."""
    alone = copy.deepcopy(part, {id(tensor): tensor for tensor in (*part.parameters(), *part.buffers())})
    if any(isinstance(each, StructuredLinear | EmbeddingReader | Lowered | Insertion) for each in part.modules()):
        alone.hf_quantizer = SurgeryLoader(SurgeryConfig(recipe=recipe, source=source))
        _save_pretrained(alone, *args, **options)
    else:
        vars(alone.config).pop("quantization_config", None)
        type(alone).save_pretrained(alone, *args, **options)


def _save_pretrained(
    model: PreTrainedModel,
    save_directory: Any,
    is_main_process: bool = True,
    state_dict: Any = None,
    *more: Any,
    **options: Any,
) -> None:
    """transformers would drop `state_dict` for the one that the quantizer gives."""
    with patch.object(model.hf_quantizer, "given_state", state_dict), writing_marks(model):
        type(model).save_pretrained(model, save_directory, is_main_process, state_dict, *more, **options)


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


def _rebuilt(names: Names, name: str, saved: dict[str, Any]) -> dict[str, nn.Module]:
    """The declared sizes are compared with the model's before anything of those sizes is built."""
    model = names.model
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
    sharing = {name, *names.located(dict.fromkeys(saved["readers"]))}
    sharing = sharing.union(*(pair for pair in ties if pair & sharing))
    sharing -= names.located(dict.fromkeys(saved.get("untied", ()))).keys() - {name}
    readers = {each: model.get_submodule(each) for each in (name, *sorted(sharing - {name}))}
    if not all(_is_embedding_or_head(each, (rows, columns)) for each in readers.values()):
        raise UserError(f"not all layers that share the weight of {name} are {rows} x {columns} embeddings or heads")
    return embedding_readers(readers, EmbeddingMatrix.rebuild(saved))


def _is_embedding_or_head(module: nn.Module, shape: Sequence[int]) -> bool:
    return isinstance(module, nn.Embedding | nn.Linear | EmbeddingReader) and module.weight.shape == shape


def _reinserted(model: PreTrainedModel, name: str, saved: dict[str, Any]) -> Insertion:
    if not any(saved["width"] in parameter.shape for parameter in model.get_submodule(name).parameters()):
        raise UserError(f"it declares a width of {saved['width']:,} for the mixer at {name}, which has no such width")
    return insertion_of(AnyMixer.rebuild(saved))
