"""A CUDA driver, a tensor framework and bundles that need no GPU, no torch and no compiler of kernels."""
