"""Converts a Hugging Face checkpoint to an Orbax checkpoint in the engine's fused layout.

Orbax saves a tree that is all in memory. So it is given empty arrays to lay out, and they are filled afterwards through
TensorStore, its storage layer, a slab at a time. `converted.py` describes the result.
"""

import argparse
import json
import logging
import math
import os
import secrets
import shutil
import signal
import sys
from collections import deque
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
import tensorstore as ts
from jax.sharding import Mesh

from jgdn.checkpoint import stream
from jgdn.checkpoint.checkpoint import Checkpoint
from jgdn.checkpoint.converted import FORMAT_VERSION, MANIFEST, PARAMS, ZARR_DTYPES, stored_places
from jgdn.checkpoint.errors import CheckpointError
from jgdn.checkpoint.layout import Parameter, Place, nest
from jgdn.checkpoint.locate import SMALL_FILES
from jgdn.checkpoint.opening import Name, open_checkpoint
from jgdn.checkpoint.vision import Tower, open_tower
from jgdn.model import sharding
from jgdn.pallas.grouped import Grouped, Scheme

_WRITES_IN_FLIGHT = 4


def convert(source: Name, destination: Name, *, quantization: str | None = None, mtp_model: Name | None = None) -> Path:
    """Builds the folder under a hidden name beside `destination`, and renames it when it is whole."""
    target = Path(os.path.expanduser(destination))
    if os.path.lexists(target):
        raise CheckpointError(f"{target} exists already, and is not overwritten. Remove it or choose another name.")
    checkpoint = open_checkpoint(source, mtp_model=mtp_model)
    dtypes = checkpoint.dtypes(None, quantization, devices=1, mtp=True)
    tower = open_tower(checkpoint.folder, checkpoint.config)

    target.parent.mkdir(parents=True, exist_ok=True)
    needed, free = stream.size_in_bytes(dtypes), shutil.disk_usage(target.parent).free
    if isinstance(tower, Tower) and tower.tensors:
        needed += sum(math.prod(tensor.shape) * tensor.dtype.itemsize for tensor in tower.tensors.values())
    if needed > free:
        raise CheckpointError(f"{target} needs {needed / 1e9:.1f} GB, and its disk has {free / 1e9:.1f} GB free")
    staging = target.absolute().with_name(f".{target.name}.partial-{secrets.token_hex(4)}")
    staging.mkdir()
    try:
        _write_params(checkpoint, dtypes, staging / PARAMS)
        assert checkpoint.folder is not None
        for pattern in SMALL_FILES:
            for file in filter(Path.is_file, checkpoint.folder.glob(pattern)):
                shutil.copyfile(file, staging / file.name)
        if isinstance(tower, Tower):
            tower.save(staging)
        config = checkpoint.config
        manifest: dict[str, Any] = {"format_version": 1, "mtp": config.mtp, "tied": config.tie_word_embeddings}
        if schemes := {p: scheme for p, scheme in dtypes.items() if isinstance(scheme, Scheme)}:
            grouped = {
                ".".join(p.path): " ".join([s.code.name, *_fields(s.abstract(p.shape))]) for p, s in schemes.items()
            }
            manifest |= {"format_version": FORMAT_VERSION, "grouped": grouped}
        (staging / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")
        staging.rename(target)  # fails if something has been put there since
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    return target


def _fields(weight: Grouped) -> list[str]:
    return [path[0].name for path, _ in jax.tree.leaves_with_path(weight)]


def _arrays(parameter: Parameter, held: Any) -> dict[Place, Any]:
    """The leaves of what holds a parameter, by their places in the stored tree."""
    places = (
        [(*parameter.path, name) for name in _fields(held)] if isinstance(held, Grouped) else stored_places(parameter)
    )
    return dict(zip(places, jax.tree.leaves(held), strict=False))


def _zarr(folder: Path) -> dict[str, Any]:
    return {"driver": "zarr", "kvstore": {"driver": "file", "path": str(folder)}}


class _EmptyArrays(ocp.type_handlers.NumpyHandler):
    """Saves a shape and a type as an array with no chunks yet, which Orbax restores as a numpy array."""

    async def serialize(self, values: Sequence[Any], infos: Sequence[Any], args: Any = None) -> list[Any]:
        names = {dtype: name for name, dtype in ZARR_DTYPES.items()}
        for leaf, info in zip(values, infos, strict=True):
            is_small = info.name.rpartition(".")[2] in ("scale", "order", *Grouped.TRANSPOSED)
            length = leaf.shape[0] if is_small else stream.slab_length(leaf.shape)
            header = {
                "shape": leaf.shape,
                "chunks": [length, *leaf.shape[1:]],
                "dtype": names[leaf.dtype],
                "compressor": None,
            }
            await ts.open({**_zarr(info.path), "metadata": header}, create=True)
        return []


def _write_params(checkpoint: Checkpoint, dtypes: stream.Dtypes, folder: Path) -> None:
    config, matrices = checkpoint.config, checkpoint.matrices
    assert matrices is not None
    mesh = Mesh(np.array(jax.devices("cpu")[:1]), (sharding.AXIS,))
    leaves = {p: _arrays(p, p.abstract(dtype, config, mesh)) for p, dtype in dtypes.items()}
    registry = ocp.type_handlers.create_type_handler_registry((jax.ShapeDtypeStruct, _EmptyArrays()))
    with ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_ocdbt=False, type_handler_registry=registry)) as saver:
        saver.save(folder, nest(item for own in leaves.values() for item in own.items()))

    # malloc keeps freed slabs for each thread that has ever held one, so TensorStore gets few threads.
    context = ts.Context({f"{work}_concurrency": {"limit": _WRITES_IN_FLIGHT} for work in ("data_copy", "file_io")})
    writes: deque[ts.WriteFutures] = deque()
    slabs = stream.stream(config, dtypes, matrices, mesh, "Converting")
    try:
        for parameter, group in groupby(slabs, lambda item: item[0].parameter):
            weights, *others = (
                ts.open(_zarr(folder / ".".join(path)), context=context).result() for path in leaves[parameter]
            )
            start = 0
            small_slabs = []
            for _, parts in group:
                values, *small = map(np.asarray, parts[0])
                writes.append(weights[start : start + len(values)].write(values))
                start += len(values)
                small_slabs.append(small)
                while len(writes) > _WRITES_IN_FLIGHT:
                    writes.popleft().result()
            for array, place, *pieces in zip(others, list(leaves[parameter])[1:], *small_slabs, strict=True):
                writes.append(array.write(stream.join(pieces, place[-1], np.concatenate)))
        while writes:
            writes.popleft().result()
    finally:
        for write in writes:  # after a failure, nothing may still be writing when the folder is removed
            write.exception()


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source", help='a folder, a hub id or "demo"')
    parser.add_argument("destination", help="the folder to create")
    parser.add_argument("--quantization", choices=["fp8", "int4"], help="round the large matrices to this")
    parser.add_argument("--mtp-model", help="take the MTP head from this model")
    args = parser.parse_args(argv)

    jax.config.update("jax_platforms", "cpu")  # leaves a GPU to whoever is using it
    logging.getLogger("absl").setLevel(logging.ERROR)  # Orbax warns of features that this format does not use
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a terminated run clears up too
    try:
        folder = convert(args.source, args.destination, quantization=args.quantization, mtp_model=args.mtp_model)
    except (ValueError, OSError) as error:  # TensorStore reports a full disk as a ValueError
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(f"Interrupted. {args.destination} was not written.")
    size = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
    print(f"Wrote {folder} ({size / 1e6:,.1f} MB)")
