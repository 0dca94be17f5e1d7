"""Checkpoints as people have them. Each gives the parameters of the plain one."""

import hashlib
import json
import shutil

import huggingface_hub.constants
import huggingface_hub.utils
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from jgdn.checkpoint import CheckpointError, open_checkpoint
from jgdn.checkpoint.convert import convert
from jgdn.model.config import ATTENTION, DELTA, Rope
from jgdn.model.sharding import make_mesh
from jgdn.schedule.sampling_params import SamplingParams
from jgdn.text.qwen4 import Qwen4Format
from jgdn.text.tokenizer import Tokenizer
from tests.checkpoint.conftest import assert_same, by_part, edit_config, load, numbered, store
from tests.checkpoints import END_OF_TEXT, IM_END, PREFIX, random_tensors, text_config, write_checkpoint
from tests.text.qwen4_files import write_text_files


@pytest.mark.parametrize("prefix", ["model.", "", "language_model.model.", "model.language_model.language_model."])
def test_prefixes(folder, tensors, expected, prefix):
    store(folder, {name.replace(PREFIX, prefix): tensor for name, tensor in tensors.items()})
    assert_same(load(folder), expected)


def test_text_only_config_with_multimodal_names(folder, expected, caplog):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config["text_config"]))
    assert_same(load(folder), expected)
    assert not caplog.records


def test_vision_tensors_are_skipped_whatever_their_type(folder, tensors, expected):
    vision = {"model.visual.merger.norm.bias": np.ones(3, np.float32), "model.visual.ids": np.ones(3, np.int64)}
    store(folder, tensors | vision)
    assert_same(load(folder), expected)


@pytest.mark.parametrize(("file_of", "index"), [(by_part, True), (by_part, False), (numbered, True), (numbered, False)])
def test_shards(folder, tensors, expected, file_of, index, caplog):
    store(folder, tensors, file_of, index=index)
    (folder / "._layers.safetensors").write_bytes(b"\0\5\26\7 what macOS leaves on a foreign disk")
    assert_same(load(folder), expected)
    assert not caplog.records


@pytest.mark.parametrize("sharded", [False, True])
def test_head_in_a_file_that_nothing_lists(folder, tensors, expected, sharded):
    head = {name: tensors.pop(name) for name in list(tensors) if name.startswith("mtp.")}
    store(folder, tensors, by_part, index=True) if sharded else store(folder, tensors)
    save_file(head, folder / "model_extra_tensors.safetensors")
    assert_same(load(folder), expected)


def test_shards_left_from_an_earlier_save_are_named_and_not_read(folder, original, expected, caplog):
    store(folder, random_tensors(text_config(), seed=1), by_part, index=True)
    shutil.copy(original / "model.safetensors", folder)
    assert_same(load(folder), expected)
    assert "layers.safetensors is not read" in caplog.text


@pytest.mark.parametrize("stored", [np.float16, ml_dtypes.bfloat16])
def test_stored_types(folder, tensors, stored):
    store(folder, {name: tensor.astype(stored).astype(np.float32) for name, tensor in tensors.items()})
    want = load(folder, dtype="bfloat16")
    store(folder, {name: tensor.astype(stored) for name, tensor in tensors.items()})
    assert_same(load(folder, dtype="bfloat16"), want)
    assert (want["embed"].dtype, want["norm"].dtype) == (ml_dtypes.bfloat16, np.float32)


@pytest.mark.parametrize(("top", "text"), [(True, ...), (..., True), (True, True), (False, True)])
@pytest.mark.parametrize("with_copy", [False, True])
def test_tied_head(folder, tensors, top, text, with_copy):
    del tensors["lm_head.weight"]
    store(folder, tensors | ({"lm_head.weight": tensors[f"{PREFIX}embed_tokens.weight"]} if with_copy else {}))
    edit_config(folder, top={"tie_word_embeddings": top}, tie_word_embeddings=text)
    assert open_checkpoint(folder).config.tie_word_embeddings
    assert "head" not in load(folder)


def test_a_head_trained_apart_is_used_though_the_config_ties_it(folder, expected, caplog):
    edit_config(folder, tie_word_embeddings=True)
    assert_same(load(folder), expected)
    assert "differs from the embedding" in caplog.text


def test_experts_fused_in_the_layers_and_one_by_one_in_the_head(tmp_path):
    folder = write_checkpoint(tmp_path, moe=True)
    want, tensors = load(folder), random_tensors(text_config(moe=True))
    for layer in range(4):
        at = f"{PREFIX}layers.{layer}.mlp.experts"
        gate, up, down = (
            np.stack([tensors.pop(f"{at}.{e}.{part}_proj.weight") for e in range(6)]) for part in ("gate", "up", "down")
        )
        tensors |= {f"{at}.gate_up_proj": np.concatenate([gate, up], axis=1), f"{at}.down_proj": down}
    store(folder, tensors)
    assert_same(load(folder), want)


def test_home_and_trailing_slash(folder, monkeypatch):
    monkeypatch.setenv("HOME", str(folder.parent))
    assert open_checkpoint("~/model/").folder == folder


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_config_saved_on_windows(folder, original, encoding):
    (folder / "config.json").write_text((original / "config.json").read_text(), encoding=encoding, newline="\r\n")
    assert open_checkpoint(folder).config == open_checkpoint(original).config


def test_older_spellings(folder):
    edit_config(folder, rope_parameters=..., rope_theta=5e6, partial_rotary_factor=0.5, rope_scaling=None)
    config = open_checkpoint(folder).config
    assert config.rope == Rope(5e6, 0.5)
    assert config.layer_types == (DELTA, DELTA, DELTA, ATTENTION)


def test_layer_types_overrule_the_interval(tmp_path):
    kinds = [ATTENTION, DELTA, ATTENTION, DELTA]
    assert open_checkpoint(write_checkpoint(tmp_path, layer_types=kinds)).config.layer_types == tuple(kinds)


@pytest.mark.parametrize("section", ["rope_parameters", "rope_scaling"])
@pytest.mark.parametrize("kind", ["rope_type", "type"])
@pytest.mark.parametrize("at_top", [False, True])
def test_yarn_wherever_it_is_put(folder, section, kind, at_top):
    fields = {section: {kind: "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}}
    edit_config(folder, top=fields) if at_top else edit_config(folder, **fields)
    config = open_checkpoint(folder).config
    assert (config.rope.yarn.factor, config.max_position_embeddings) == (4, 8192)


@pytest.mark.parametrize("at_top", [False, True])
def test_overrides_hold_at_either_level_and_keep_the_fields_beside_them(folder, at_top):
    def overridden(**fields):
        return open_checkpoint(folder, hf_overrides=fields if at_top else {"text_config": fields}).config

    edit_config(folder, rope_parameters={"rope_theta": 5e6})
    yarn = overridden(rope_parameters={"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048})
    assert (yarn.rope.yarn.factor, yarn.max_position_embeddings) == (4, 8192)
    assert yarn.rope.theta == 5e6
    assert overridden(max_position_embeddings=5000).max_position_embeddings == 5000


def test_end_tokens_come_from_both_files(folder):
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [IM_END, 7]}))
    assert open_checkpoint(folder).end_tokens == (IM_END, 7, END_OF_TEXT)
    (folder / "generation_config.json").unlink()
    assert open_checkpoint(folder).end_tokens == (END_OF_TEXT,)


@pytest.mark.parametrize(("do_sample", "temperature"), [(True, 0.6), (None, 0.6), (False, 0)])
def test_sampling_defaults(folder, do_sample, temperature):
    fields = {"do_sample": do_sample, "temperature": 0.6, "top_k": 20.0, "top_p": None, "pad_token_id": 1}
    (folder / "generation_config.json").write_text(json.dumps(fields))
    defaults = open_checkpoint(folder).sampling_defaults
    assert defaults == {"temperature": temperature, "top_k": 20} and SamplingParams(**defaults).top_k == 20


@pytest.mark.parametrize(("top", "text", "warnings"), [(1, ..., 1), (..., 1, 1), (..., ..., 0), (..., 0, 0)])
def test_a_promised_head_that_is_absent_is_mentioned_once(tmp_path, caplog, top, text, warnings):
    folder = write_checkpoint(tmp_path, mtp=False)
    edit_config(folder, top={"mtp_num_hidden_layers": top}, mtp_num_hidden_layers=text)
    assert "mtp" not in load(folder)
    assert ["without speculation" in record.message for record in caplog.records] == [True] * warnings


def test_a_head_that_was_not_promised_is_used(folder, expected):
    edit_config(folder, mtp_num_hidden_layers=...)
    assert_same(load(folder), expected)


@pytest.mark.parametrize("has_head", [False, True])
def test_tensors_of_another_engines_drafter_are_named_and_left(folder, tensors, expected, caplog, has_head):
    theirs = {
        "mtp.draft_lm_head.weight_packed": np.ones((8, 6), np.int32),
        "mtp.draft_mask": np.ones(512, bool),
        "mtp.layers.1.mlp.up_proj.weight": np.ones((80, 48), np.float32),
    }
    store(folder, {name: x for name, x in tensors.items() if has_head or not name.startswith("mtp.")} | theirs)
    assert_same(load(folder), {name: x for name, x in expected.items() if has_head or name != "mtp"})
    assert "drafter tensors that jgdn does not use" in caplog.text and "mtp.draft_lm_head.weight_packed" in caplog.text


@pytest.mark.parametrize(
    ("stored", "scales"),
    [
        ({"k_scale": [0.5], "v_scale": [0.25]}, (0.5, 0.25)),
        ({"k_proj.k_scale": 0.5, "v_proj.v_scale": 0.25}, (0.5, 0.25)),
        ({"attn.k_scale": [[[0.5]], [[2]]], "attn.q_scale": 3}, (2, 1)),
        ({"kv_scale": 0.5}, (0.5, 0.5)),
        ({"k_scale": 1, "v_scale": -1}, None),
    ],
)
def test_the_caches_scales_under_each_name(folder, tensors, stored, scales):
    at = f"{PREFIX}layers.3.self_attn"
    store(folder, tensors | {f"{at}.{name}": np.array(value, np.float32) for name, value in stored.items()})
    assert open_checkpoint(folder, kv_scales=True).config.kv_scales == ((scales, (1, 1)) if scales else ())
    assert open_checkpoint(folder).config.kv_scales == ()


def test_the_head_can_be_left_out(original):
    assert "mtp" not in open_checkpoint(original).load("float32", None, make_mesh(1), mtp=False)


@pytest.mark.parametrize("has_own", [False, True])
@pytest.mark.parametrize("part", ["", "mtp.safetensors"])
def test_borrowed_head(tmp_path, folder, tensors, expected, caplog, has_own, part):
    tuned = write_checkpoint(tmp_path / "tuned", seed=1, mtp=has_own, mtp_num_hidden_layers=1)
    store(folder, tensors, by_part, index=True)
    (folder / "layers.safetensors").unlink()  # only the head's shard is needed
    got = load(tuned, mtp_model=folder / part)
    assert not caplog.records
    assert_same(got, load(tuned) | {"mtp": expected["mtp"]})


@pytest.fixture
def cached(folder, tensors, tmp_path, monkeypatch):
    """owner/name in an offline hub cache: a snapshot of links to blobs."""
    store(folder, tensors, by_part, index=True)
    root, commit = tmp_path / "hub" / "models--owner--name", "a" * 40
    for part in ("blobs", "refs", f"snapshots/{commit}"):
        (root / part).mkdir(parents=True)
    (root / "refs" / "main").write_text(commit)
    for file in list(folder.iterdir()):
        blob = file.rename(root / "blobs" / hashlib.sha256(file.read_bytes()).hexdigest())
        (root / "snapshots" / commit / file.name).symlink_to(f"../../blobs/{blob.name}")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(root.parent))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    return root / "snapshots" / commit


def test_hub_cache_by_id_by_snapshot_and_by_its_folder(cached, expected):
    for name in ("owner/name", cached, cached.parent.parent):
        assert_same(load(name), expected)


def test_a_revision_picks_its_snapshot(cached):
    other = shutil.copytree(cached, cached.with_name("b" * 40), symlinks=True)
    (cached.parent.parent / "refs" / "v2").write_text(other.name)
    for name in ("owner/name", cached.parent.parent):
        assert [open_checkpoint(name, revision=each).folder for each in (None, "v2", other.name)] == [
            cached,
            other,
            other,
        ]


def test_hub_id_that_cannot_be_fetched(cached):
    with pytest.raises(CheckpointError, match="no folder owner/other, and the hub did not give it"):
        open_checkpoint("owner/other")


@pytest.fixture
def downloads(cached, monkeypatch):
    """The weight files that the hub is asked for."""
    asked, download = set(), huggingface_hub.snapshot_download

    def record(repo, **options):
        files = [file.name for file in cached.iterdir()] + ["pytorch_model.bin", "modeling.py"]
        wanted = huggingface_hub.utils.filter_repo_objects(files, allow_patterns=options["allow_patterns"])
        asked.update(file for file in wanted if file.endswith((".safetensors", ".bin", ".py")))
        return download(repo, **options)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", record)
    return asked


def test_only_what_is_needed_is_downloaded(downloads, original):
    assert open_checkpoint("owner/name", load_format="dummy").config == open_checkpoint(original).config
    assert not downloads
    open_checkpoint(original, mtp_model="owner/name")
    assert downloads == {"mtp.safetensors"}
    open_checkpoint("owner/name")
    assert downloads == {"mtp.safetensors", "layers.safetensors", "outside.safetensors"}


def test_qwen4s_text_files_are_fetched_and_converted_without_its_python(cached, tmp_path, monkeypatch):
    published, fetched = write_text_files(cached, ranks=400), tmp_path / "fetched"
    (published / "tokenizer-compat" / "tokenizer_config.json").write_text("{}")

    def files_in(folder):
        return {str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file()}

    def download(repo, allow_patterns, **options):
        for name in huggingface_hub.utils.filter_repo_objects(files_in(published), allow_patterns=allow_patterns):
            (fetched / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(published / name, fetched / name)
        return fetched

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    assert open_checkpoint("owner/name", load_format="dummy").folder == fetched
    copies = convert("owner/name", tmp_path / "a"), convert(published, tmp_path / "b")
    assert files_in(published) - files_in(fetched) == {"encoding_qwen4.py", "tokenizer-compat/tokenization.py"}
    for folder in copies:
        assert {name for name in files_in(fetched) if "safetensors" not in name} < files_in(folder)
        assert not list(folder.rglob("*.py")) and isinstance(Tokenizer(folder).chat_format, Qwen4Format)


def test_a_hub_model_is_refused_before_its_weights_are_downloaded(downloads, cached):
    edit_config(cached, top={"quantization_config": {"quant_method": "awq", "version": "gemv"}})
    with pytest.raises(CheckpointError, match="gemv"):
        open_checkpoint("owner/name")
    assert not downloads
