"""The gemm family's declaration; `family.Gemm` ties it together."""
