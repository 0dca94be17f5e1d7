"""Which requests run in each step, and who holds which slot and page. No jax here."""
