"""Where the two families of matmul kernels divide the work."""

MEMORY_BOUND = 32  # up to so many tokens the portable matmul waits for memory, and is the best at grouped weights
