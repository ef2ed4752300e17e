"""Variants to a bundle. The DSL is imported only when something has to be compiled."""
