# The dense layers of an LLM server.
name: gemm
arch: [sm_90a]
epilogues:
  residual: acc + residual[m, n]
kernels:
  - family: gemm
    dtype: [bf16, f16]
    epilogue: [none, bias, bias_gelu, swiglu, residual, linear_combination]
