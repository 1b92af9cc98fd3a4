# To convert again: structsurgeon convert ORIGINAL --patch THIS_FILE
version: 3
effort: default
seed: 0
bits: 6.0
mixer: sprugnoli
core: trellis
dtype: auto
