import os
from pathlib import Path
from unittest import mock

import jax

from jgdn.checkpoint import open_checkpoint
from jgdn.engine import startup

# Compiling takes most of the suite's time. Servers that tests start share this cache through the environment.
os.environ.setdefault("XDG_CACHE_HOME", str(Path(__file__).parent.parent / ".pytest_cache"))
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # on a GPU, PyTorch and other workers need room too
jax.config.update("jax_num_cpu_devices", 8)

# A tiny model takes far longer to compile than to run, so this process leaves its code unoptimised. `demo`, and the
# processes that tests start, are compiled as for users.
QUICK = {"xla_cpu_use_fusion_emitters": False, "xla_backend_optimization_level": 0}
USUAL = {"xla_cpu_use_fusion_emitters": True, "xla_backend_optimization_level": 3}

if jax.__version_info__ < (0, 11) and "XLA_FLAGS" not in os.environ:  # later ones lack the first flag
    with mock.patch.dict(os.environ, XLA_FLAGS=" ".join(f"--{name}={value}".lower() for name, value in QUICK.items())):
        jax.devices()
    demo, make_compiler = open_checkpoint("demo").config, startup._compiler

    def _compiler(shapes, *arguments, **options):
        compiler = make_compiler(shapes, *arguments, **options)
        compiler._options = USUAL if shapes.config.vocab_size == demo.vocab_size else compiler._options
        return compiler

    startup._compiler = _compiler
