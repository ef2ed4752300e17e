"""The gemm family's test cases and float64 results. This package alone in the family needs torch."""

from quackc.families.gemm.reference.drafts import cases

__all__ = ["cases"]
