"""GPU kernels. Only `kernels.gpu` imports them, since Triton comes with the CUDA builds of torch alone."""
