# To convert again: structsurgeon convert ORIGINAL --patch THIS_FILE
version: 1
mixer: vardim
core: sparse
keep: 0.5
insert: before-mlp
effort: default
seed: 0
dtype: auto
