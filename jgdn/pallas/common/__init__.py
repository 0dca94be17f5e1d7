"""What `hopper/` and `portable/` share: helpers, and the kernels that have one body for every card."""
