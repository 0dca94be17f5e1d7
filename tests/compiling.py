"""Most tests take far longer to compile than to run, so XLA leaves their code unoptimised.

`demo` in this process, and the servers that have the shared flags, run enough to be compiled as for users.
"""

import os

import jax

# Later versions lack the first flag.
FLAGS = "--xla_cpu_use_fusion_emitters=false --xla_backend_optimization_level=0" * (jax.__version_info__ < (0, 11))
USUAL = {"xla_cpu_use_fusion_emitters": True, "xla_backend_optimization_level": 3}
DEMO_VOCAB = 4096


def with_usual_options_for_demo(make_compiler):
    def compiler_for(shapes, *arguments, **options):
        compiler = make_compiler(shapes, *arguments, **options)
        if shapes.config.vocab_size == DEMO_VOCAB:
            compiler._options, compiler._identity = USUAL, compiler._identity + repr(USUAL)
        return compiler

    return compiler_for


def as_for_users(environment=None):
    return {name: value for name, value in (environment or os.environ).items() if (name, value) != ("XLA_FLAGS", FLAGS)}
