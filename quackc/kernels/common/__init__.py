"""Tracing, and the instructions that any family may use."""
