# Mixture-of-experts layers. Tokens are grouped by expert, and the offsets stay on the device.
name: moe
arch: [sm_90a]
epilogues:
  routed: acc * routing_weight[m]
kernels:
  # The up projection. With gather, tokens are read where they lie.
  - family: gemm
    dtype: bf16
    varlen: m
    gather: [false, true]
    epilogue: [none, swiglu]
  # The down projection, scaled by each token's routing weight.
  - family: gemm
    dtype: bf16
    varlen: m
    epilogue: routed
  # The gradient of the tokens.
  - family: gemm
    dtype: bf16
    varlen: m
    b_major: n
    epilogue: [none, dswiglu]
  # The gradient of each expert's weight.
  - family: gemm
    dtype: bf16
    varlen: k
    gather: [false, true]
