import os
from pathlib import Path

import jax

from jgdn.engine import startup
from tests.compiling import FLAGS, with_usual_options_for_demo

# Compiling takes most of the suite's time. Servers that tests start share this cache through the environment.
os.environ.setdefault("XDG_CACHE_HOME", str(Path(__file__).parent.parent / ".pytest_cache"))
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # on a GPU, PyTorch and other workers need room too
jax.config.update("jax_num_cpu_devices", 8)
if FLAGS:
    os.environ["XLA_FLAGS"] = FLAGS
    startup._compiler = with_usual_options_for_demo(startup._compiler)
