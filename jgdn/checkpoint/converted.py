"""Reading a converted checkpoint, which is a folder of:

    jgdn.json   the `Manifest`, written last
    params/     an Orbax checkpoint of the unsharded parameter tree
    config.json, generation_config.json and the tokenizer's files, as the source had them

Orbax keeps each array as a Zarr folder. Ours are uncompressed and chunked along the first axis only, so each chunk
is read as a `Tensor`, just as a tensor in a safetensors file is.
"""

import math
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

import jax.numpy as jnp
import msgspec
import numpy as np

from jgdn.checkpoint.errors import CheckpointError, reading
from jgdn.checkpoint.packed import Packed
from jgdn.checkpoint.settings import Json, Positive, read_json
from jgdn.checkpoint.stored import Matrix
from jgdn.checkpoint.tables import with_scale
from jgdn.checkpoint.tensor import FLOAT32, FP8, Tensor
from jgdn.model.config import FP8_BLOCK, NGramHash
from jgdn.model.parameter import KeyPath, Kind, Parameter, scale_shape
from jgdn.pallas.grouped import CODES, E4M3, Code, Scheme

FORMAT_VERSION = 3  # the newest. A checkpoint is written as the oldest that can hold it
_GROUPS = (16, 32, 64, 128)
MANIFEST = "jgdn.json"
PARAMS = "params"
ZARR_DTYPES = {name: jnp.dtype(name) for name in ("<f4", "<f2", "bfloat16", "float8_e4m3fn", "<u2", "|u1", "<i4")}
_Arrays = Annotated[str, msgspec.Meta(pattern=f"^({'|'.join(CODES)}) q scales( zeros)?( factor)?( order)?$")]


class Manifest(msgspec.Struct, omit_defaults=True):
    """The content of jgdn.json."""

    format_version: Literal[1, 2, 3]  # 2 adds weights in groups, and 3 the n-gram tables
    mtp: bool  # whether the MTP head is there
    tied: bool  # whether the output head is the embedding
    grouped: dict[str, _Arrays] = {}  # for each weight that is stored in groups: its code, then its arrays
    kv_scales: tuple[tuple[Positive, Positive], ...] = ()  # as in `ModelConfig`
    ngram_hashes: list[NGramHash] = []


def read_manifest(folder: Path) -> Manifest | None:
    """None for a folder that is not a converted checkpoint."""
    file = folder / MANIFEST
    if not file.exists():
        if (folder / PARAMS).is_dir() and not any(folder.glob("*.safetensors")):
            raise CheckpointError(f"{folder} has no {MANIFEST}: it is a conversion that did not finish. Convert again.")
        return None
    manifest = read_json(file)
    version = manifest.get("format_version")
    if type(version) is int and version > FORMAT_VERSION:
        raise CheckpointError(
            f"{folder} has format version {version}, and this jgdn reads up to {FORMAT_VERSION}. "
            "Upgrade jgdn, or convert the source again."
        )
    try:
        return msgspec.convert(manifest, Manifest)
    except msgspec.ValidationError as error:
        raise CheckpointError(f"{file} is damaged: {error}") from None


def stored_paths(parameter: Parameter, fields: Iterable[str] = ()) -> list[KeyPath]:
    """Where the stored tree has its arrays: a `Grouped` weight's `fields`, or else its values and any FP8 scales."""
    path = parameter.path
    plain = [(*path, "w") if parameter.kind in (Kind.LINEAR, Kind.TABLE) else path, (*path, "scale")]
    return [(*path, field) for field in fields] or plain


def find_matrices(
    folder: Path, wanted: Iterable[Parameter], manifest: Manifest, *, exactly: bool
) -> dict[KeyPath, Matrix]:
    """Where each wanted parameter is. With `exactly`, an array that none of them reads is refused."""
    unread = {file.parent for file in (folder / PARAMS).glob("*/.zarray")} if exactly else set()
    matrices = {}
    for parameter in wanted:
        code, *fields = manifest.grouped.get(".".join(parameter.path), "plain").split()
        arrays = [folder / PARAMS / ".".join(path) for path in stored_paths(parameter, fields)]
        if fields:
            parts: list[Any] = [_grouped(dict(zip(fields, arrays, strict=True)), parameter.shape, CODES[code])]
        elif (parts := _chunks(arrays[0], parameter.shape))[0].dtype == FP8 and parameter.kind is Kind.TABLE:
            parts = _attach_row_scales(parts, _chunks(arrays[1], (parameter.shape[0], 1)))
        elif parts[0].dtype == FP8:
            parts = _attach_scales(parts, _chunks(arrays[1], scale_shape(parameter.shape)))
        matrices[parameter.path] = Matrix.of(*parts)
        unread -= set(arrays)
    if unread:
        raise CheckpointError(f"{folder} does not match the model's config.json: {min(unread).name} is left over")
    return matrices


def refuse_misread_gptq(folder: Path, matrices: dict[KeyPath, Matrix]) -> None:
    """Some releases converted symmetric GPTQ with every zero point off by one. That cannot be undone, since they also
    dequantised some weights by those zero points."""
    for path, matrix in matrices.items():
        if isinstance(weight := matrix.ranges[0].tensor, Packed) and weight.zeros:
            zeros = weight.zeros(0, weight.shape[-2])
            if any((zeros == weight.code.zero + error).all() for error in (-1, 1)):
                raise CheckpointError(
                    f"{folder} was converted by a release of jgdn that misread GPTQ's zero points, so its weights are "
                    f"wrong ({'.'.join(path)} is one). Convert the source again."
                )


def _grouped(arrays: dict[str, Path], shape: tuple[int, ...], code: Code) -> Packed:
    """A weight that is stored as `Grouped`. Its `q` is in chunks of rows, and each other array is one chunk."""
    groups = _header(arrays["scales"]).get("shape")
    if not (isinstance(groups, list) and len(groups) == len(shape) and groups[-2] in [shape[-1] // g for g in _GROUPS]):
        raise CheckpointError(f"{arrays['scales']} is {groups}, which does not fit a weight of {list(shape)}")
    like = Scheme(code, shape[-1] // groups[-2], FLOAT32, True, True, True).abstract(shape)
    chunks = _chunks(arrays["q"], like.q.shape)
    small = {field: _chunks(array, getattr(like, field).shape)[0] for field, array in arrays.items() if field != "q"}
    zeros, factor = (small[field].columns if field in small else None for field in ("zeros", "factor"))
    scales, order = small["scales"], small["order"].whole() if "order" in small else None

    def rows(start: int, count: int) -> np.ndarray:
        read = Matrix.of(*chunks).read(np.arange(start, start + count), like.q.dtype)
        return chunks[0].checked(read.view(FP8)).view(read.dtype) if code == E4M3 else read

    return Packed(shape, code, like.group, rows, scales.columns, scales.dtype, zeros, factor, order, prepacked=True)


def _attach_scales(chunks: list[Tensor], scales: list[Tensor]) -> list[Tensor]:
    """FP8 chunks with their scales, which are consecutive rows of one chunk."""
    if len(scales) != 1 or any(size % FP8_BLOCK for chunk in chunks for size in chunk.shape[-2:]):
        raise CheckpointError(f"{chunks[0].file.parent} was not written by jgdn's converter. Convert the source again.")
    attached, offset = [], 0
    for chunk in chunks:
        scale = replace(scales[0], offset=offset, shape=scale_shape(chunk.shape))
        attached.append(replace(chunk, scale=scale))
        offset += math.prod(scale.shape) * scale.dtype.itemsize
    return attached


def _attach_row_scales(chunks: list[Tensor], scales: list[Tensor]) -> list[Tensor]:
    """The same for an n-gram table, which has a scale for each row."""
    if len(scales) != 1:
        raise CheckpointError(f"{chunks[0].file.parent} was not written by jgdn's converter. Convert the source again.")
    stride = chunks[0].rows * scales[0].dtype.itemsize
    return [with_scale(x, replace(scales[0], offset=i * stride, shape=(x.rows, 1))) for i, x in enumerate(chunks)]


def _header(array: Path) -> Json:
    if not (array / ".zarray").exists():
        raise CheckpointError(f"{array / '.zarray'} is missing. A copy of the folder must include its hidden files.")
    return read_json(array / ".zarray")


def _chunks(array: Path, shape: tuple[int, ...]) -> list[Tensor]:
    header = _header(array)
    if header.get("shape") != list(shape):
        raise CheckpointError(f"{array} is {header.get('shape')} where the config implies {list(shape)}")
    match header:
        case {"chunks": [int(length), *rest], "dtype": str(name), "compressor": None, "order": "C"} if (
            length > 0 and rest == list(shape[1:]) and name in ZARR_DTYPES
        ):
            dtype = ZARR_DTYPES[name]
        case _:
            raise CheckpointError(f"{array} was not written by jgdn's converter. Convert the source again.")

    chunks, needed = [], length * math.prod(shape[1:]) * dtype.itemsize  # Zarr pads the last chunk
    for index, start in enumerate(range(0, shape[0], length)):
        file = array / (str(index) + ".0" * (len(shape) - 1))
        with reading(file):
            size = file.stat().st_size
        if size != needed:
            raise CheckpointError(f"{file} is cut off or damaged: it has {size:,} bytes, not {needed:,}")
        chunks.append(Tensor(array.name, file, 0, dtype, (min(length, shape[0] - start), *shape[1:])))
    return chunks
