"""The compiled routines in c/. They keep no state, so they always see the weights as they are now."""

from .call import Call
from .library import TYPES, activations, instruction_set, supports
from .ops import apply_paths, butterfly, decode_codes, decode_rows, sparse_to_dense, structured_linear, supports_mixer
