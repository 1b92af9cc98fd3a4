# A variation-diminishing mixer inserted before each MLP. It changes nothing until it is trained.
version: 3
mixer: vardim
insert: before-mlp
depth: 4
