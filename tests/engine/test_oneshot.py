"""`jgdn.generate` answers from the files that a name means at the time of the call."""

import shutil

import pytest

import jgdn
from jgdn.engine import oneshot
from tests.checkpoints import TWO_LAYERS, write_checkpoint
from tests.engine.conftest import PLAIN

OPTIONS = PLAIN | {"max_num_batched_tokens": 128, "max_tokens": 6, "temperature": 0, "ignore_eos": True}


@pytest.fixture(autouse=True)
def forget():
    yield
    oneshot._kept.clear()


def test_it_follows_a_new_save_and_a_change_of_directory(tmp_path, monkeypatch):
    for seed, name in enumerate("ab"):
        (tmp_path / name / "ckpt").mkdir(parents=True)
        write_checkpoint(tmp_path / name / "ckpt", seed=seed, **TWO_LAYERS)

    def reply():
        return jgdn.generate([1, 2, 3], model="ckpt", **OPTIONS).token_ids

    monkeypatch.chdir(tmp_path / "a")
    first, engines = reply(), list(oneshot._kept.values())
    (tmp_path / "a/ckpt/train.log").write_text("not one of the model's files")
    assert reply() == first and list(oneshot._kept.values()) == engines
    monkeypatch.chdir(tmp_path / "b")
    assert reply() != first
    for file in (tmp_path / "a/ckpt").glob("*.safetensors"):
        shutil.copyfile(file, tmp_path / "b/ckpt" / file.name)  # in place, and of the same size
    assert reply() == first


def test_it_follows_a_hub_models_new_commit_and_an_edited_template(tmp_path, monkeypatch):
    class Recorder:
        error = None

        def __init__(self, *_, **__):
            self.generate = lambda _: self

    monkeypatch.setattr(oneshot, "Engine", Recorder)
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: tmp_path / commit)
    engines, template = [], tmp_path / "chat.txt"
    for commit, text in ("a", "1"), ("a", None), ("b", None), ("b", "22"):  # noqa: B007 (the hub above reads it)
        if text:
            template.write_text(text)
        engines.append(jgdn.generate("x", model="owner/name", chat_template=str(template)))
    assert [engines.index(engine) for engine in engines] == [0, 0, 2, 3]
