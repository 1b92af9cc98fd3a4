# Llama at half of its blocks' parameters, with fewer of them in the middle blocks.
# Tuned on the 30 blocks of SmolLM2-135M-Instruct, and not on a larger model.
version: 3
keep: 0.535  # from block 20 on
rules:  # the first that matches counts
  - {targets: "layers.?.*", keep: 0.515}  # blocks 0 to 9
  - {targets: "layers.1*", keep: 0.45}  # blocks 10 to 19
