"""Writes GPTQ checkpoints as Qwen's own -GPTQ-Int4 releases are stored. Needs neither torch nor a quantiser."""

import json
import re
import shutil
from pathlib import Path

import ml_dtypes  # noqa: F401 (teaches NumPy bfloat16)
import numpy as np
from safetensors.numpy import load_file, save_file

GROUP = 128
SETTINGS = {
    **{"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": True, "desc_act": False},
    **{"damp_percent": 0.01, "static_groups": False, "true_sequential": True, "modules_to_not_convert": []},
    "dynamic": {
        **{"lm_head": {}, "model.language_model.embed_tokens": {}},
        **{f"-:.*{part}.*": {} for part in ("attn", "shared_expert", "mtp", "visual")},
    },
}


def write_gptq(source, destination, *, twin=None, bits=4, stored_zero=None):
    """Copies the checkpoint in `source`, with its dense MLPs or routed experts quantised symmetrically.

    Returns those weights as they were rounded, in float32 and by their names in `source`. `twin` is a folder for an
    unquantised copy that holds them. `qzeros` is filled with `stored_zero`: by default the true zero, as Qwen's are.
    """
    source, stored, rounded = Path(source), {}, {}
    tensors = {name: x for file in sorted(source.glob("*.safetensors")) for name, x in load_file(file).items()}

    def quantise(module, weight):
        parts, values = _quantise(weight.astype(np.float32), bits, stored_zero)
        stored.update({f"{module}.{part}": np.ascontiguousarray(x) for part, x in parts.items()})
        return values

    for name, tensor in tensors.items():
        if "_proj" not in name or re.search("attn|shared_expert|mtp|visual", name):
            stored[name] = tensor
        elif tensor.ndim == 2:
            rounded[name] = quantise(name.removesuffix(".weight"), tensor)
        else:  # stacked experts are stored one by one
            experts, fused = name.rsplit(".", 1)
            parts = fused.split("_")[:-1]
            rounded[name] = np.empty(tensor.shape, np.float32)
            for e, part in np.ndindex(len(tensor), len(parts)):
                given, out = (np.split(x[e], len(parts))[part] for x in (tensor, rounded[name]))
                out[:] = quantise(f"{experts}.{e}.{parts[part]}_proj", given)

    for folder, content in [(destination, stored), *([(twin, tensors | rounded)] if twin else [])]:
        shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
        save_file(content, Path(folder) / "model.safetensors", {"format": "pt"})
    config = json.loads((source / "config.json").read_text()) | {"quantization_config": SETTINGS | {"bits": bits}}
    (Path(destination) / "config.json").write_text(json.dumps(config))
    return rounded


def _quantise(weight, bits, stored_zero):
    rows, columns = weight.shape
    groups, zero = weight.reshape(rows, -1, GROUP), 1 << bits - 1
    scales = np.maximum(np.abs(groups).max(axis=2, keepdims=True) / (zero - 0.5), 1e-6).astype(np.float16)
    levels = np.clip(np.rint(groups / scales.astype(np.float32)), -zero, zero - 1)

    def packed(fields):
        """Along the last axis, lowest bits first."""
        fields = fields.astype(np.uint8)
        return (fields if bits == 8 else fields[:, ::2] | fields[:, 1::2] << 4).view(np.int32)

    return {
        "qweight": packed((levels + zero).reshape(rows, columns)).T,
        "qzeros": packed(np.full((columns // GROUP, rows), zero if stored_zero is None else stored_zero)),
        "scales": scales[..., 0].T,
        "g_idx": np.arange(columns, dtype=np.int32) // GROUP,
    }, (levels * scales.astype(np.float32)).reshape(rows, columns)
