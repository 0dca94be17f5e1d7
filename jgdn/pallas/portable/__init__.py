"""Mosaic GPU kernels for every card from Ampere on. They use `mma` and `cp.async`, and compute in bfloat16."""

CARDS = ("8.0", "8.6", "8.7", "8.9", "9.0", "10.0", "10.3", "11.0", "12.0", "12.1")  # compute capabilities
