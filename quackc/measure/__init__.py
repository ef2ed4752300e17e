"""Checking and timing bundles on a GPU."""
