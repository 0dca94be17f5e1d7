"""Fine-tune a model and its MTP head on a file of chats, and write a checkpoint that `jgdn serve` opens."""

import argparse
import contextlib
import fcntl
import hashlib
import json
import logging
import math
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from jgdn.common.sizes import BLOCK
from jgdn.engine.command import interruptible, leave

SHORTEST_ROW = 2048  # unless --max-length says otherwise
MOST_HELD_OUT = 500  # chats


def _number(kind: type, test: Callable[[Any], bool], wanted: str) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        with contextlib.suppress(ValueError):
            if test(value := kind(text)):
                return value
        raise argparse.ArgumentTypeError(f"must be {wanted}, not {text}")

    return parse


def _arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    count = _number(int, lambda n: n > 0, "a whole number above 0")
    positive = _number(float, lambda x: 0 < x < math.inf, "a number above 0")
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model", help="demo, a folder or a hub id")
    add("data", type=Path, help='a JSONL file with {"messages": [...]} on each line')
    add("out", help="the folder to create")
    weights = parser.add_mutually_exclusive_group().add_argument
    weights("--full", action="store_true", help="train all weights, and not a LoRA adapter")
    weights("--quantization", choices=["fp8", "int4"], default="auto", help="round the adapter's frozen base to this")
    add("--lora-r", type=count, default=16, help="the adapter's rank (default: 16)")
    add("--lora-alpha", type=positive, default=32, help="its update is scaled by alpha / rank (default: 32)")
    add("--learning-rate", type=positive, help="the peak (default: 2e-4, or 1e-5 with --full)")
    add("--mtp-learning-rate", type=positive, default=1e-4, help="the MTP head's (default: 1e-4)")
    add("--epochs", type=count, default=3, help="passes over the file (default: 3)")
    add("--max-length", type=count, help=f"tokens in a packed row (default: {SHORTEST_ROW}, or the longest chat's)")
    add("--batch-size", type=count, help="rows in a step (default: one for each device)")
    fraction = _number(float, lambda x: 0 <= x < 1, "from 0 to below 1")
    add("--held-out", type=fraction, default=0.05, help="the share of the chats that is only scored (default: 0.05)")
    add("--save-steps", type=count, default=100, help="steps between checkpoints and held-out scores (default: 100)")
    add("--seed", type=_number(int, lambda n: n >= 0, "a whole number from 0"), default=0, help="of the chats' order")
    args = parser.parse_args(argv)
    args.learning_rate = args.learning_rate or (1e-5 if args.full else 2e-4)
    return args


def main(argv: Sequence[str] | None = None) -> None:
    args = _arguments(argv)
    logging.getLogger("absl").setLevel(logging.ERROR)  # Orbax
    with interruptible("jgdn train: interrupted. The same command resumes from the last checkpoint."):
        try:
            print(f"Wrote {_run(args)}")
        except (ValueError, OSError) as error:
            leave(f"jgdn train: {error}")
        except RuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            leave("jgdn train: Out of memory. Lower --batch-size or --max-length, or use LoRA with --quantization.")
        leave()


def _run(args: argparse.Namespace) -> Path:
    import jax  # these are slow to import, and --help has no need of them
    import numpy as np
    import orbax.checkpoint as ocp

    from jgdn.checkpoint import settings
    from jgdn.checkpoint.locate import locate
    from jgdn.checkpoint.save import open_base
    from jgdn.checkpoint.staging import new_folder
    from jgdn.device.platform import MOST_OF_A_CARD, start_jax
    from jgdn.text.tokenizer import Tokenizer
    from jgdn.train import data, loop

    out, folder = new_folder(args.out), locate(args.model)[0]
    most = args.max_length or settings.read_config(folder).max_position_embeddings
    tokenizer = Tokenizer(folder)
    ends = {*settings.read_end_tokens(folder), -1 if tokenizer.end_token is None else tokenizer.end_token}
    chats = data.read_chats(args.data.expanduser(), tokenizer.caching("train"), ends, most)
    open_base(args.model)  # refuses now what could not be saved at the end

    start_jax(MOST_OF_A_CARD)
    longest = max(len(document.ids) for chat in chats for document in chat)
    args.max_length = args.max_length or max(SHORTEST_ROW, longest + -longest % BLOCK)
    args.batch_size = args.batch_size or jax.device_count()
    if args.batch_size % jax.device_count():
        raise ValueError(f"--batch-size is {args.batch_size}, which {jax.device_count()} devices cannot share evenly.")
    chats = [chats[index] for index in np.random.default_rng(args.seed).permutation(len(chats))]
    kept = min(math.ceil(len(chats) * args.held_out), MOST_HELD_OUT, len(chats) - 1)
    rows, held_out = (data.packed(part, args.max_length) for part in (chats[kept:], chats[:kept]))
    tokens = f"{rows.trained.sum():,} of {np.count_nonzero(rows.segment_ids):,} tokens"
    print(f"Training on {tokens}, in {len(rows.ids):,} rows. Chats held out: {kept}.", flush=True)

    run = {name: value for name, value in vars(args).items() if name not in ("data", "out", "save_steps")}
    run["data"] = hashlib.sha256(b"".join(hashlib.sha256(x).digest() for x in rows)).hexdigest()
    with _work_folder(out, run) as work:
        options = ocp.CheckpointManagerOptions(max_to_keep=1, cleanup_tmp_directories=True)
        with ocp.CheckpointManager(work / "steps", options=options) as checkpoints:
            loop.train(args, rows, held_out, checkpoints, work / "result" / "model")
        (work / "result" / "model").rename(out)
    return out


@contextlib.contextmanager
def _work_folder(out: Path, run: dict[str, Any]) -> Iterator[Path]:
    """A folder beside `out` for one run's checkpoints, locked while it runs, and removed once it has succeeded."""
    work = out.absolute().with_name(f"{out.name}.checkpoints")
    record = work / "run.json"
    if any(work.glob("*")) and not record.exists():
        raise ValueError(f"{work} is needed for checkpoints, and holds something else.")
    work.mkdir(parents=True, exist_ok=True)
    with record.open("a+") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(f"Another run is training {out}.") from None
        if not any(step.name.isdigit() for step in work.glob("steps/*")):
            record.write_text(json.dumps(run))
        if differing := [name for name, value in json.loads(record.read_text()).items() if run.get(name) != value]:
            raise ValueError(f"{work} is from a run with other {', '.join(differing)}. Remove it to start again.")
        shutil.rmtree(work / "result", ignore_errors=True)
        yield work
        shutil.rmtree(work, ignore_errors=True)
