"""Converts a Hugging Face checkpoint to an Orbax checkpoint in the engine's fused layout.

Orbax saves a tree that is all in memory. So it is given empty arrays to lay out, and they are filled afterwards through
TensorStore, its storage layer, a slab at a time. `converted.py` describes the result.
"""

import argparse
import logging
import sys
from collections import deque
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import jax
import msgspec
import numpy as np
import orbax.checkpoint as ocp
import tensorstore as ts
from flax.traverse_util import unflatten_dict
from jax.sharding import Mesh
from safetensors.numpy import save_file

from jgdn.checkpoint import stream
from jgdn.checkpoint.converted import MANIFEST, PARAMS, ZARR_DTYPES, Manifest, stored_paths
from jgdn.checkpoint.locate import copy_small_files
from jgdn.checkpoint.opening import Name, open_checkpoint
from jgdn.checkpoint.staging import new_folder, require_space, staging_folder
from jgdn.checkpoint.stored import Matrix
from jgdn.checkpoint.vision import TOWER_FILE, Tower, open_tower
from jgdn.model import sharding
from jgdn.model.parameter import KeyPath, Parameter
from jgdn.pallas.grouped import Grouped, Scheme

_WRITES_IN_FLIGHT = 4


def convert(source: Name, destination: Name, *, quantization: str | None = None, mtp_model: Name | None = None) -> Path:
    """Writes `destination` whole or not at all."""
    target = new_folder(destination)
    checkpoint = open_checkpoint(source, mtp_model=mtp_model, kv_scales=True)
    dtypes = checkpoint.dtypes(None, quantization, devices=1, mtp=True)
    config, folder = checkpoint.config, checkpoint.folder
    assert folder and checkpoint.matrices
    tower = open_tower(folder, config)
    vision = tower.read() if isinstance(tower, Tower) else {}
    schemes = {p: scheme for p, scheme in dtypes.items() if isinstance(scheme, Scheme)}
    grouped = {".".join(p.path): " ".join([s.code.name, *_fields(s.abstract(p.shape))]) for p, s in schemes.items()}
    hashes = list(config.ngrams.hashes) if config.ngrams else []
    version: Any = 3 if hashes else 2 if grouped else 1
    manifest = Manifest(version, config.mtp, config.tie_word_embeddings, grouped, config.kv_scales, hashes)

    require_space(target, stream.size_in_bytes(dtypes) + sum(tensor.nbytes for tensor in vision.values()))
    with staging_folder(target) as (staging, signals):
        _write_params(checkpoint.matrices, dtypes, staging / PARAMS, signals)
        copy_small_files(folder, staging)
        if vision:
            save_file(vision, staging / TOWER_FILE)
        (staging / MANIFEST).write_bytes(msgspec.json.format(msgspec.json.encode(manifest)) + b"\n")
    return target


def _fields(weight: Grouped) -> list[str]:
    return [path[0].name for path, _ in jax.tree.leaves_with_path(weight)]


def _arrays(parameter: Parameter, weight: Any) -> dict[KeyPath, Any]:
    """A weight's arrays, by their paths in the stored tree."""
    paths = stored_paths(parameter, _fields(weight) if isinstance(weight, Grouped) else ())
    return dict(zip(paths, jax.tree.leaves(weight), strict=False))


def _zarr(folder: Path) -> dict[str, Any]:
    return {"driver": "zarr", "kvstore": {"driver": "file", "path": str(folder)}}


class _EmptyArrays(ocp.type_handlers.NumpyHandler):
    """Saves a shape and a type as an array with no chunks yet, which Orbax restores as a numpy array."""

    async def serialize(self, values: Sequence[Any], infos: Sequence[Any], args: Any = None) -> list[Any]:
        names = {dtype: name for name, dtype in ZARR_DTYPES.items()}
        for leaf, info in zip(values, infos, strict=True):
            is_small = info.name.rpartition(".")[2] in ("scale", "order", *Grouped.TRANSPOSED)
            length = leaf.shape[0] if is_small else stream.slab_length(leaf.shape)
            chunks = [length, *leaf.shape[1:]]
            header = {"shape": leaf.shape, "chunks": chunks, "dtype": names[leaf.dtype], "compressor": None}
            await ts.open({**_zarr(info.path), "metadata": header}, create=True)
        return []


def _write_params(matrices: dict[KeyPath, Matrix], dtypes: stream.Dtypes, folder: Path, signals: list[int]) -> None:
    mesh = Mesh(np.array(jax.devices("cpu")[:1]), (sharding.AXIS,))
    leaves = {p: _arrays(p, p.abstract(dtype, mesh)) for p, dtype in dtypes.items()}
    registry = ocp.type_handlers.create_type_handler_registry((jax.ShapeDtypeStruct, _EmptyArrays()))
    with ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_ocdbt=False, type_handler_registry=registry)) as saver:
        saver.save(folder, unflatten_dict({path: leaf for own in leaves.values() for path, leaf in own.items()}))

    # malloc keeps freed slabs for each thread that has ever held one, so TensorStore gets few threads.
    context = ts.Context({f"{work}_concurrency": {"limit": _WRITES_IN_FLIGHT} for work in ("data_copy", "file_io")})
    writes: deque[ts.WriteFutures] = deque()
    slabs = stream.stream(dtypes, matrices, mesh, "Converting")
    try:
        for parameter, group in groupby(slabs, lambda item: item[0].parameter):
            weights, *others = (
                ts.open(_zarr(folder / ".".join(path)), context=context).result() for path in leaves[parameter]
            )
            start = 0
            small_slabs = []
            for _, parts in group:
                if signals:
                    return
                values, *small = map(np.asarray, parts[0])
                writes.append(weights[start : start + len(values)].write(values))
                start += len(values)
                small_slabs.append(small)
                while len(writes) > _WRITES_IN_FLIGHT:
                    writes.popleft().result()
            for array, path, *pieces in zip(others, list(leaves[parameter])[1:], *small_slabs, strict=True):
                writes.append(array.write(stream.join(pieces, path[-1], np.concatenate)))
        while writes:
            writes.popleft().result()
    finally:
        for write in writes:  # after a failure, nothing may still be writing when the folder is removed
            write.exception()


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source", help='a folder, a hub id or "demo"')
    parser.add_argument("destination", help="the folder to create")
    parser.add_argument("--quantization", choices=["fp8", "int4"], help="quantise the large matrices to this")
    parser.add_argument("--mtp-model", help="take the MTP head from this model")
    args = parser.parse_args(argv)

    jax.config.update("jax_platforms", "cpu")  # leaves a GPU to whoever is using it
    logging.getLogger("absl").setLevel(logging.ERROR)  # Orbax warns of features that this format does not use
    try:
        folder = convert(args.source, args.destination, quantization=args.quantization, mtp_model=args.mtp_model)
    except (ValueError, OSError) as error:  # TensorStore reports a full disk as a ValueError
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(f"Interrupted. {args.destination} was not written.")
    size = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
    print(f"Wrote {folder} ({size / 1e6:,.1f} MB)")
