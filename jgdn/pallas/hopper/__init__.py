"""Mosaic GPU kernels for the H100 and H200. Beside each, a function of the same arguments says what it needs."""

CARDS = ("9.0",)  # compute capabilities
PROCESSORS = 132
