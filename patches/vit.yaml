# ViT at half of its blocks' values, with fewer of them in the first three blocks and the last.
# Tuned on vit-base-patch16-224's 12 blocks. Its classifier reads only one token of the last block.
version: 1
keep: 0.594  # blocks 6 to 10
rules:  # the first that matches counts
  - {targets: ["*.[0-2].*", "*1.*"], keep: 0.36}  # blocks 0 to 2, and 11
  - {targets: "*.[0-5].*", keep: 0.53}
