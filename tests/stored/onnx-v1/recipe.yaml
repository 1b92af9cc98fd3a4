# To convert again: structsurgeon convert ORIGINAL --patch THIS_FILE
version: 3
effort: fast
seed: 0
bits: 4.0
mixer: bidiag
core: trellis
dtype: auto
