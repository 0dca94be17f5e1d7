"""The tensors that a folder of safetensors files holds, from the files' headers alone.

The safetensors library maps whole files and does not tell where a tensor lies, so the header is parsed here.
"""

import json
import logging
import math
import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import Annotated

import jax.numpy as jnp
import msgspec
import numpy as np

from jgdn.checkpoint.errors import CheckpointError, first_few, reading
from jgdn.checkpoint.settings import Fields, read_json
from jgdn.checkpoint.tensor import FP8, Tensor

logger = logging.getLogger(__name__)

INDEX = "model.safetensors.index.json"
SINGLE = "model.safetensors"
_DTYPES: dict[str, np.dtype] = {"BF16": np.dtype(jnp.bfloat16), "F8_E4M3": FP8}
_DTYPES |= {
    name: np.dtype(f"{name[0].lower()}{int(name[1:]) // 8}") for name in ["F32", "F16", "I32", "I64", "U32", "I8", "U8"]
}
_WeightMap = Annotated[dict[str, str], msgspec.Meta(min_length=1)]
_MAX_HEADER = 100_000_000  # the format's own limit


class _Entry(msgspec.Struct):
    """A tensor in a safetensors header."""

    dtype: str
    shape: tuple[Annotated[int, msgspec.Meta(ge=0)], ...]
    data_offsets: tuple[int, int]


def short_name(name: str) -> str:
    """A tensor's name without the prefixes that depend on which class saved it."""
    return re.sub(r"^((model|language_model)\.)*", "", name)


def is_mtp(name: str) -> bool:
    return short_name(name).startswith("mtp.")


def has_mtp_head(names: Iterable[str]) -> bool:
    """Other tensors under `mtp.` are for another engine's drafter, and may be there without the head."""
    return any(short_name(name).startswith(("mtp.fc.", "mtp.layers.0.")) for name in names)


def is_wanted(name: str, tower: bool) -> bool:
    """Whether a tensor is the vision tower's (with `tower`) or else the text model's. RoPE's buffers are neither."""
    return short_name(name).startswith(("visual.", "vision_tower.")) == tower and not name.endswith("_emb.inv_freq")


def read_index(folder: Path) -> dict[str, str]:
    """The file that holds each tensor; empty without an index."""
    if not (folder / INDEX).exists():
        return {}
    files: dict[str, str] = Fields(folder / INDEX, read_json(folder / INDEX)).get("weight_map", _WeightMap)
    for file in set(files.values()):
        path = PurePosixPath(file)
        if path.is_absolute() or ".." in path.parts or path.suffix != ".safetensors":
            raise CheckpointError(f"{folder / INDEX} names {file}: not safetensors, or outside the checkpoint's folder")
    return files


def read_folder(folder: Path, *, only_mtp: bool = False) -> dict[str, Tensor]:
    """The text model's tensors by their names on disk. With `only_mtp`, the other files need not be there."""
    present = sorted(file.name for file in folder.glob("[!.]*.safetensors"))
    index = read_index(folder)
    if SINGLE in present and SINGLE not in index.values():
        index, files = {}, [SINGLE]  # as in transformers: an index beside it is left from an earlier save
    elif index:
        files = sorted({file for name, file in index.items() if is_mtp(name) or not only_mtp})
    else:
        files = sorted({each for file in present for each in _siblings(file)})
        if not files:
            raise CheckpointError(_no_weights(folder))
    if missing := [file for file in files if not (folder / file).exists()]:
        raise CheckpointError(f"{folder} lacks {first_few(missing)}. Was the download interrupted?")

    tensors: dict[str, Tensor] = {}
    for file in files:
        for name, tensor in read_header(folder / file).items():
            if name in tensors and name not in index:
                raise CheckpointError(f"{name} is in both {tensors[name].file} and {tensor.file}")
            if name not in tensors or index[name] == file:
                tensors[name] = tensor

    # An MTP head that was added later is in a file that the index does not list.
    for file in sorted(set(present) - set(files) - set(index.values())):
        head = {} if has_mtp_head(tensors) else read_header(folder / file)
        if head and all(map(is_mtp, head)):
            tensors |= head
        else:
            logger.warning("%s is not read: the weights are in %s", folder / file, INDEX if index else SINGLE)
    return {name: tensor for name, tensor in tensors.items() if is_mtp(name) or not only_mtp}


def read_tower(folder: Path) -> dict[str, Tensor]:
    """The vision tower's tensors by their short names. If the text model's files have none, any other file may."""
    present, indexed = {file.name for file in folder.glob("[!.]*.safetensors")}, set(read_index(folder).values())
    own = {SINGLE} if SINGLE in present - indexed else indexed
    for files in (own, present - own):
        headers = [read_header(folder / file, tower=True) for file in sorted(files)]
        if any(headers):
            return {short_name(name): tensor for header in headers for name, tensor in header.items()}
    return {}


def _siblings(file: str) -> list[str]:
    """Every file of the set that a name such as model-00002-of-00004.safetensors belongs to."""
    if not (match := re.fullmatch(r"(.*-)(\d+)(-of-(\d{1,5})\.safetensors)", file)):
        return [file]
    return [file, *(f"{match[1]}{i:0{len(match[2])}}{match[3]}" for i in range(1, int(match[4]) + 1))]


def _no_weights(folder: Path) -> str:
    if pickles := [file.name for file in sorted(folder.iterdir()) if file.suffix in (".bin", ".pt", ".pth")]:
        return f"{folder} has only pickles ({first_few(pickles)}), which can run code. Save the model as safetensors."
    return f"{folder} has no .safetensors files. To run its shape on random weights, use --load-format dummy."


def read_header(file: Path, *, tower: bool = False) -> dict[str, Tensor]:
    """One file's tensors: the text model's, or with `tower` the vision tower's."""
    with reading(file) as stream:
        size, opening = file.stat().st_size, stream.read(16)
        length = int.from_bytes(opening[:8], "little")
        if size > 8 and (length > _MAX_HEADER or opening[8:9] != b"{"):
            raise CheckpointError(f"{file} is not a safetensors file: it starts with {opening!r}")
        if size <= 8 or size < 8 + length:
            raise CheckpointError(f"{file} is cut off inside its header, at {size:,} bytes. Download it again.")
        stream.seek(8)
        text = stream.read(length)
    try:
        entries = msgspec.convert({n: e for n, e in json.loads(text).items() if n != "__metadata__"}, dict[str, _Entry])
    except (ValueError, msgspec.ValidationError) as error:
        raise CheckpointError(f"{file} has a damaged header: {error}") from error
    needed = 8 + length + max((entry.data_offsets[1] for entry in entries.values()), default=0)
    if size < needed:
        raise CheckpointError(f"{file} is cut off: it has {size:,} of {needed:,} bytes. Download it again.")

    tensors = {}
    for name, entry in entries.items():
        dtype, shape, (begin, end) = entry.dtype, entry.shape, entry.data_offsets
        if not is_wanted(name, tower) or (is_mtp(name) and dtype not in _DTYPES):  # such as another drafter's mask
            continue
        if dtype not in _DTYPES:
            raise CheckpointError(f"{name} in {file} has the type {dtype}; jgdn reads {', '.join(_DTYPES)}")
        if begin < 0 or end - begin != math.prod(shape) * _DTYPES[dtype].itemsize:
            raise CheckpointError(f"{file} has a damaged header: {name} is {dtype}{list(shape)} in {end - begin} bytes")
        tensors[name] = Tensor(name, file, 8 + length + begin, _DTYPES[dtype], shape)
    return tensors
