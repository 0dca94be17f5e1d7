"""Most tests take far longer to compile than to run, so XLA leaves their code unoptimised.

That compiles three times as fast, and runs four times as slowly.
"""

import contextlib
import os
from unittest import mock

import jax

from jgdn.engine import startup

_HAS_OLD_EMITTERS = jax.__version_info__ < (0, 11)
FLAGS = "--xla_cpu_use_fusion_emitters=false " * _HAS_OLD_EMITTERS + (
    "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true "
    "--xla_cpu_parallel_codegen_split_count=1"
)


@contextlib.contextmanager
def optimised():
    """For an engine that will run a great deal. It is enough to make it within this."""
    make, options = startup._compiler, {"xla_backend_optimization_level": 2}

    def compiler_for(*arguments, **keywords):
        compiler = make(*arguments, **keywords)
        compiler._options, compiler._identity = compiler._options | options, compiler._identity + repr(options)
        return compiler

    with mock.patch.object(startup, "_compiler", compiler_for):
        yield


def as_for_users(environment=None):
    """Without the flags above, and without CI's allocator, which would change what a test of memory sees."""
    ours = {("XLA_FLAGS", FLAGS), ("LD_PRELOAD", "libtcmalloc_minimal.so.4"), ("PYTHONMALLOC", "malloc")}
    return dict(pair for pair in (environment or os.environ).items() if pair not in ours)
