"""Has an installed vLLM do a benchmark's work, once with each number of drafts. It runs `vllm_peer`."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jgdn.checkpoint import open_checkpoint
from jgdn.engine.drafts import RIGHT
from scripts.bench.configs import published_config
from scripts.bench.measure import SAMPLING

_OFFLINE = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "HF_HUB_OFFLINE": "1"}
_HAS_VLLM = "import importlib.util; print(importlib.util.find_spec('vllm') or '', end='')"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--vllm", metavar="PYTHON", help="a Python that has vLLM, which is timed on the same work")
    parser.add_argument("--vllm-drafts", nargs="+", type=int, help="it is timed with each, and the best counts")
    parser.add_argument("--vllm-options", metavar="JSON", type=json.loads, default={}, help="arguments of vllm.LLM")


def reports(args: argparse.Namespace, usual_drafts: Sequence[int], **work: Any) -> dict[int, dict[str, Any]]:
    """The seconds that the `work` of a `Job` took, by the number of drafts. Call it before JAX has taken the GPU."""
    if not args.vllm:
        return {}
    if not shutil.which(args.vllm) or not subprocess.run([args.vllm, "-c", _HAS_VLLM], stdout=subprocess.PIPE).stdout:
        sys.exit(f"--vllm: {args.vllm} is not a Python that has vLLM")
    config = published_config(open_checkpoint(args.shape, load_format="dummy").config, args.quantization)
    job = work | {"sampling": SAMPLING, "options": args.vllm_options, "acceptance": RIGHT[0]}
    own, found = args.num_speculative_tokens, {}
    for drafts in args.vllm_drafts or (usual_drafts if own is None else [own]):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(config))
            argument = json.dumps(job | {"folder": folder, "drafts": drafts})
            command = [args.vllm, "-m", "scripts.bench.vllm_peer", argument]
            subprocess.run(command, env=os.environ | _OFFLINE, stdout=sys.stderr, check=True)
            found[drafts] = json.loads(Path(folder, "report.json").read_text())
    return found
