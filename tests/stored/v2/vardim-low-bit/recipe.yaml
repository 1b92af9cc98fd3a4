# To convert again: structsurgeon convert ORIGINAL --patch THIS_FILE
version: 2
mixer: vardim
core: low-bit
effort: default
seed: 0
dtype: auto
bits: 6.0
