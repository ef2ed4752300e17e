# What the GPU tests need beyond the shipped specs. No op here has a general kernel.
name: features
arch: [sm_90a]
kernels:
  - family: gemm
    dtype: bf16
    tile: 128x128
    cluster: 2x1
    persistence: dynamic
    fallback: false
  - family: gemm
    dtype: bf16
    out_dtype: f32
    epilogue: [sigmoid, softplus]
    tile: 128x128
    fallback: false
  - family: gemm
    dtype: bf16
    epilogue: swiglu
    gate_layout: [concat, interleaved]
    tile: 128x128
    fallback: false
