# To convert again: structsurgeon convert ORIGINAL --patch THIS_FILE
version: 1
mixer: sprugnoli
core: sparse
keep: 0.5
rules:
- targets:
  - c_attn
  core: sparse
- targets:
  - attn.c_proj
  core: '2:4'
- targets:
  - c_fc
  core: lu
- targets:
  - mlp.c_proj
  core: diagonal
effort: default
seed: 0
dtype: auto
