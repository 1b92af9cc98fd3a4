# GPT-2 at half of its blocks' parameters, with more of them in the later blocks.
# Tuned on gpt2's 12 blocks. A model with fewer keeps less than half, and one with more keeps more.
version: 3
keep: 0.556  # from block 9 on
rules:  # the first that matches counts
  - {targets: "h.[0-1].*", keep: 0.40}
  - {targets: "h.[0-4].*", keep: 0.47}
  - {targets: "h.[0-8].*", keep: 0.53}
