"""The fused step, which runs all of a converted model's blocks in one compiled call."""
