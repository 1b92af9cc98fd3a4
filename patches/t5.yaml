# T5 at half of its blocks' parameters, with more of them in the decoder.
# Tuned on t5-small, calibrated on English text and measured on translation.
version: 3
keep: 0.53  # the decoder
rules:
  - {targets: "encoder.*", keep: 0.46}
