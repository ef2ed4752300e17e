"""The Hopper kernel: TMA and WGMMA."""
