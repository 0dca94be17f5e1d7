"""The sizes and types that the scheduler, the device and the kernels all use. No jax here."""
