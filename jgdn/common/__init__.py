"""The sizes, types and helpers that several folders use. No jax here."""
