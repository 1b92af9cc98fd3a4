"""Compiled kernels for CPUs (`cpu`) and GPUs (`triton`), beside their definitions in plain torch (`reference`)."""
