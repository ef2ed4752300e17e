"""GEMM kernels, composed of a scheduler, a producer, a mainloop and an epilogue."""
