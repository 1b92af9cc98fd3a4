# The bidiagonal mixer alone, in place of each attention output projection. It needs real training.
version: 3
mixer: bidiag
core: diagonal  # one scale per channel, so the mixers do all the mixing
depth: 8
targets: [attention-output]
