import gc
import os
import shutil
from pathlib import Path

import jax

from jgdn.jax_internals import ask_ptxas_once
from tests.compiling import FLAGS

# Compiling takes most of the suite's time. Servers that tests start share this cache through the environment.
os.environ.setdefault("XDG_CACHE_HOME", str(Path(__file__).parent.parent / ".pytest_cache"))
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # on a GPU, PyTorch and other workers need room too
gc.set_threshold(50_000, 20, 20)  # tracing makes objects so fast that the default spends seconds looking for cycles
jax.config.update("jax_num_cpu_devices", 8)
if jax.__version_info__ >= (0, 12, 1):
    ask_ptxas_once()
if not shutil.which("nvidia-smi"):  # on a GPU, what is tested must be the code that users get
    os.environ["XLA_FLAGS"] = FLAGS
