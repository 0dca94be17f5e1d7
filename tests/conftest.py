import gc
import importlib.util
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


def pytest_terminal_summary(terminalreporter):
    """One line on the parts of the suite that this environment cannot run."""
    missing = []
    if not importlib.util.find_spec("torch"):
        install = "pip install torch --index-url https://download.pytorch.org/whl/cpu"
        missing.append(f"the comparisons with transformers (for those: .venv/bin/{install})")
    if jax.__version_info__ < (0, 12):
        missing.append("the kernels, which need Python 3.12 (for those: rm -r .venv; python3.12 run test)")
    if missing and terminalreporter.stats.get("skipped"):
        terminalreporter.write_line(f"Left out: {' and '.join(missing)}.", yellow=True)
