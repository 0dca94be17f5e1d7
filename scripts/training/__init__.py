"""Holds one command. The training code is in scripts/demo."""
