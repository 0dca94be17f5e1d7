"""Parameters are described once, and their stored names are fixed."""

from dataclasses import replace

import flax.linen as nn
import jax
import numpy as np
from jax.sharding import PartitionSpec as P

from jgdn.checkpoint import Checkpoint, huggingface, open_checkpoint, safetensors
from jgdn.checkpoint.formats.config import QuantConfig
from jgdn.model.architectures import ARCHITECTURES, model_class, parameters
from jgdn.model.config import ATTENTION, DELTA, SHAPES
from jgdn.model.parameter import Kind, Parameter, Section
from jgdn.model.sharding import make_mesh
from jgdn.model.transformer import Transformer
from tests.checkpoint.conftest import assert_same, store
from tests.checkpoints import write_checkpoint

# Converted checkpoints and users' parameter trees have these. Add to them; never change one.
ATTENTION_NAMES = "input_norm post_norm attention.qkv attention.q_norm attention.k_norm attention.out"
DELTA_NAMES = "input_norm post_norm delta.qkvz delta.ba delta.conv delta.A_log delta.dt_bias delta.norm delta.out"
MLP_NAMES = {
    "27B": "mlp.gate_up mlp.down",
    "35B-A3B": "moe.router moe.gate_up moe.down moe.shared.gate_up moe.shared.down moe.shared_gate",
}


def test_the_stored_names_are_fixed():
    for shape, mlp in MLP_NAMES.items():
        want = {"embed", "head", "norm", "mtp.fc", "mtp.embedding_norm", "mtp.hidden_norm", "mtp.norm"}
        for layer, mixer in [("layers_0", DELTA_NAMES), ("layers_1", ATTENTION_NAMES), ("mtp.layer", ATTENTION_NAMES)]:
            want |= {f"{layer}.{name}" for name in f"{mixer} {mlp}".split()}
        config = replace(SHAPES[shape], layer_types=(DELTA, ATTENTION))
        assert sorted(".".join(parameter.path) for parameter in parameters(config)) == sorted(want)


class WithProbe(Transformer):
    @nn.nowrap
    def describe(self):
        sections = [Section("probe_a", 4), Section("probe_b", 2, 3)]
        return super().describe() | {"probe": Parameter.fused(Kind.MATRIX, sections, self.config.hidden_size)}


def test_one_description_is_enough_to_initialise_load_shard_and_save(tmp_path, monkeypatch):
    monkeypatch.setitem(ARCHITECTURES, "probed", WithProbe)
    config = replace(open_checkpoint(write_checkpoint(tmp_path)).config, architecture="probed")
    shapes = jax.eval_shape(model_class(config)(config).init, jax.random.key(0), np.zeros((1, 1), int))["params"]
    rng = np.random.default_rng(0)
    params = jax.tree.map(lambda x: rng.random(x.shape, np.float32), shapes)

    store(tmp_path, tensors := huggingface.named_tensors(config, params))
    a, b = tensors["model.probe_a.weight"], tensors["model.probe_b.weight"]
    assert (a.shape, b.shape) == ((4, 48), (6, 48))
    matrices = huggingface.find_matrices(tmp_path, safetensors.read_folder(tmp_path), parameters(config), QuantConfig())
    checkpoint = Checkpoint(config, matrices=matrices)
    assert_same(checkpoint.load("float32", None, make_mesh(1)), params)

    probe = checkpoint.load("float32", None, make_mesh(2))["probe"]
    assert probe.sharding.spec == P("tp")
    assert_same(probe.addressable_data(1), np.vstack([a[2:], b[3:]]))
    assert Checkpoint(config).load("float32", None, make_mesh(1))["probe"].shape == (10, 48)
