# ViT at half of its blocks' parameters, allocated across the layers by their measured cost. It is slow to fit.
# Tuned on vit-base-patch16-224. A fixed `keep` for each block did worse there than an even one.
version: 3
keep: 0.5
effort: best
calibration_tokens: 49152  # 245 images
