# BERT at half of its blocks' parameters, with more of them in the later blocks.
# Tuned on bert-base-uncased's 12 blocks, for masked tokens. The gain there is slight.
version: 3
keep: 0.553  # from block 9 on
rules:  # the first that matches counts
  - {targets: "layer.[0-1].*", keep: 0.41}
  - {targets: "layer.[0-5].*", keep: 0.49}
  - {targets: "layer.[0-8].*", keep: 0.52}
