"""Find weights that are not numbers."""

from torch import nn

from ..errors import UserError


def require_finite(model: nn.Module, what: str) -> None:
    """A buffer may be infinite, as a mask is, and so may the bias with which a head rules out a token."""
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None  # type: ignore[operator]
    bias = getattr(head, "bias", None)
    for name, tensor in model.state_dict(keep_vars=True).items():
        if tensor.is_floating_point() and tensor.numel() and not tensor.is_meta:
            least, most = tensor.detach().aminmax()  # It keeps a NaN, and needs no copy.
            bounded = isinstance(tensor, nn.Parameter) and tensor is not bias
            if most.isnan() or (bounded and (least.isinf() or most.isinf())):
                raise UserError(f"{what} is damaged: some values of {name} are not finite.")
