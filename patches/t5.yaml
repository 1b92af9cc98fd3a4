# T5 at half of its blocks' values, with more of them in the encoder.
# Tuned on t5-small, calibrated on plain text.
version: 1
keep: 0.44  # the decoder
rules:
  - {targets: "encoder.*", keep: 0.58}
