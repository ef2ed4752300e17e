"""From a warp's sums to the outputs."""
