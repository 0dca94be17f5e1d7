"""The sizes that the kernels are built around. No jax here, since the scheduler needs them too."""

BLOCK = 64  # tokens in one tile of the tensor cores, one chunk of the delta rule, and one KV page
GROUP = 128  # the side of a block of FP8 weights, and the columns of an FP8 activation that share a scale
FP8_MAX = 448.0  # e4m3's largest value
MAX_ACCEPTED = 16  # tokens that a request gains in a step, and the most that are pending beside its recurrent state
MAX_WIDTH = 20  # tokens in a decode row. With more, the delta rule's kernel spills its registers
GIB = 2**30


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def pages_for(tokens: int) -> int:
    return -(-tokens // BLOCK)
