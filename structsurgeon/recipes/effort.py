"""What each `--effort` spends."""

from typing import NamedTuple


class Effort(NamedTuple):
    tokens: int  # of calibration text
    depth: int  # the most factors in one mixer
    iterations: int  # of the core's solver
    rank: int | None = None  # the eigenvectors of a wide H or G that the solver tells apart; None for all
    for_each_channel: float = 0  # of the widest layer, where that makes more tokens
    fills_up: bool = True  # A causal model writes the tokens that the data lacks.
    gradient_share: float = 1.0  # of the tokens, that can do for a causal model's G when it is quantized
    trial_tokens: int = 0  # on which each layer of a fast fit is measured alone, to allocate the parameters
    weighted: bool = False  # Tokens count in the statistics by their gradients.
    sample_share: float = 0.0  # of the calibration tokens, that a causal model writes itself although it has data
    reconstructs: bool = False  # Each block is fitted and trained on the inputs that the converted model gives it.


EFFORTS = {
    "fast": Effort(tokens=6144, depth=4, iterations=6, rank=768, for_each_channel=1.5),
    "default": Effort(
        tokens=24576, depth=12, iterations=14, for_each_channel=4, gradient_share=0.5, sample_share=1 / 8
    ),
    "best": Effort(
        tokens=98304,
        depth=32,
        iterations=30,
        for_each_channel=12,
        trial_tokens=2048,
        weighted=True,
        sample_share=0.5,
        reconstructs=True,
    ),
}
