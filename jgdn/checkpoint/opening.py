"""Opening a checkpoint: every check that can be made before the weights are read."""

import logging
import os
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from jgdn.checkpoint import converted, huggingface, safetensors, settings, tables
from jgdn.checkpoint.checkpoint import Checkpoint
from jgdn.checkpoint.errors import CheckpointError, first_few
from jgdn.checkpoint.formats.config import QuantConfig, read_quant_config
from jgdn.checkpoint.locate import download_weights, locate
from jgdn.checkpoint.stored import Matrix
from jgdn.common.tokenizer_files import vocabulary_files
from jgdn.model import sharding
from jgdn.model.architectures import parameters
from jgdn.model.config import SHAPES, ModelConfig
from jgdn.model.parameter import KeyPath, Kind, Parameter

logger = logging.getLogger(__name__)

Name = str | os.PathLike[str]


def open_checkpoint(
    model: Name,
    *,
    mtp_model: Name | None = None,
    load_format: str = "auto",
    revision: str | None = None,
    hf_overrides: Mapping[str, Any] | None = None,
    quantization: str | None = None,
    kv_scales: bool = False,
) -> Checkpoint:
    """Opens "demo", a Hugging Face folder, a converted folder or a hub id.

    `mtp_model` names another checkpoint, or one safetensors file, to take the MTP head from. With
    `load_format="dummy"` the weights are random, and `model` may also be a key of `SHAPES`. `revision` is a hub
    model's branch, tag or commit, and `hf_overrides` replaces fields of its config.json. `quantization` is only checked
    here, so that a wrong one is refused before the download. With `kv_scales`, the config has those for an FP8 cache.
    """
    if load_format == "dummy" and mtp_model is not None:
        raise CheckpointError("mtp_model has no use with random weights")
    if isinstance(model, str) and model in SHAPES and not os.path.isdir(model):
        if load_format != "dummy":
            raise CheckpointError(f"{model} is a shape without weights. Name a checkpoint, or use --load-format dummy.")
        if hf_overrides:
            raise CheckpointError(f"hf_overrides needs a config.json, and the shape {model} has none")
        return Checkpoint(SHAPES[model])

    folder, repo = locate(model, revision)
    manifest = converted.read_manifest(folder)  # first, since a newer format may have changed anything else
    config = settings.read_config(folder, hf_overrides)
    quant = read_quant_config(folder)
    quant.rounding(quantization)
    end_tokens = settings.read_end_tokens(folder, hf_overrides)
    checkpoint = Checkpoint(config, folder, end_tokens, settings.read_sampling_defaults(folder), quant=quant)
    quantisable = sharding.why_indivisible(config, 1, quantized=True) is None
    if load_format == "dummy":
        with_tokenizer = folder if vocabulary_files(folder) else None
        like = {8: "fp8", 4: "int4"}.get(quant.bits) if quantisable else None
        return replace(checkpoint, folder=with_tokenizer, quantized=like)

    head = {} if mtp_model is None else _borrow_mtp_head(mtp_model, config)
    if repo:
        download_weights(folder, repo, revision)
    if manifest:
        config = tables.with_hashes(folder, config, manifest.ngram_hashes)
        stored = replace(config, mtp=manifest.mtp, tie_word_embeddings=manifest.tied)
        matrices = converted.find_matrices(folder, parameters(stored), manifest, exactly=True) | head
        if quant.symmetric is not False:
            converted.refuse_misread_gptq(folder, matrices)
    else:
        tensors = {
            name: x for name, x in safetensors.read_folder(folder).items() if not (head and safetensors.is_mtp(name))
        }
        config, tensors = tables.read_hashes(folder, tensors, config), huggingface.without_hashes(tensors, config)
        matrices = huggingface.find_matrices(folder, tensors, stored_parameters(config, tensors), quant) | head
    if kv_scales:
        scales = manifest.kv_scales if manifest else huggingface.read_kv_scales(tensors, config)
        config = replace(config, kv_scales=scales)
    if config.tie_word_embeddings and ("head",) in matrices:
        if equal(matrices["embed",], matrices["head",], config.vocab_size):
            del matrices["head",]
        else:
            logger.warning("%s ties its head, but lm_head.weight differs from the embedding, so it is used", folder)
    has_mtp = any(path[0] == "mtp" for path in matrices)
    if config.mtp and not has_mtp:
        logger.warning(
            "%s has no MTP tensors although its config promises them, so it runs without speculation. "
            "--mtp-model borrows the head of its base model.",
            model,
        )
    config = replace(config, mtp=has_mtp, tie_word_embeddings=("head",) not in matrices)

    linears = {p: matrices[p.path] for p in parameters(config) if p.kind in (Kind.LINEAR, Kind.VOCABULARY)}
    fp8 = quantisable and any(m.is_fp8 for p, m in linears.items() if p.kind is Kind.LINEAR and not p.in_mtp)
    schemes = {p.path: scheme for p, m in linears.items() if quantisable and (scheme := m.scheme(p.shape[-2]))}
    kept = {p for p, m in linears.items() if p.path in schemes or (fp8 and m.is_fp8 and p.kind is Kind.LINEAR)}
    if dequantised := [
        ".".join(p.path) for p, m in linears.items() if m.is_quantised and p not in kept and not p.in_mtp
    ]:
        message = "%s has weights whose parts differ in format or do not fill whole blocks. These are dequantised: %s"
        logger.warning(message, folder, first_few(dequantised))
    return replace(checkpoint, config=config, quantized="fp8" if fp8 else None, matrices=matrices, schemes=schemes)


def stored_parameters(config: ModelConfig, names: Collection[str]) -> tuple[Parameter, ...]:
    """The parameters that tensors of these names should make up. The names say which of the two heads are there."""
    tied = config.tie_word_embeddings and not any(safetensors.short_name(name).startswith("lm_head.") for name in names)
    return parameters(replace(config, mtp=safetensors.has_mtp_head(names), tie_word_embeddings=tied))


def _borrow_mtp_head(name: Name, config: ModelConfig) -> dict[KeyPath, Matrix]:
    wanted = [parameter for parameter in parameters(replace(config, mtp=True)) if parameter.in_mtp]
    source = Path(os.path.expanduser(name))
    if source.suffix == ".safetensors" and source.is_file():
        tensors = {key: tensor for key, tensor in safetensors.read_header(source).items() if safetensors.is_mtp(key)}
    else:
        source, repo = locate(name)
        if repo:
            download_weights(source, repo, only_mtp=True)
        manifest = converted.read_manifest(source)
        if manifest and manifest.mtp:
            return converted.find_matrices(source, wanted, manifest, exactly=False)
        tensors = {} if manifest else safetensors.read_folder(source, only_mtp=True)
    if not safetensors.has_mtp_head(tensors):
        raise CheckpointError(f"mtp_model {name} has no MTP tensors")
    folder = source.parent if source.is_file() else source
    quant = read_quant_config(folder) if (folder / "config.json").exists() else QuantConfig()
    return huggingface.find_matrices(source, tensors, wanted, quant)


def equal(first: Matrix, second: Matrix, rows: int) -> bool:
    dtype = first.exact_dtype
    return all(
        first.read(part, dtype).tobytes() == second.read(part, dtype).tobytes()
        for part in np.array_split(np.arange(rows), rows // 1024 + 1)
    )
