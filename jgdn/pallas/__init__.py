"""The ops. An op's file has its equation, a plain `jax.numpy` reference, and the kernels that may stand in for it.

A block is a CUDA thread block, or BLOCK tokens of a prefill. A warpgroup is 128 threads, and an SM a streaming
multiprocessor. "Splits" are the partial sums of split-K. Axis letters, for the whole project:

    T  tokens in the packed buffer    S  state slots          D  model width
    R  rows of a step                 P  KV pages             H  heads
    W  tokens in a decode row, γ + 1  C  convolved channels   K, V  key and value widths of a head
    B  whole sequences                L  layers of one kind   E  experts
"""
