# To convert again: structsurgeon convert ORIGINAL --patch THIS_FILE
version: 2
mixer: bidiag
core: low-bit
targets:
- convolutions
effort: default
seed: 0
dtype: auto
bits: 6
