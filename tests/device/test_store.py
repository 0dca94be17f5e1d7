"""Keeping compiled programs on disk."""

import importlib.metadata
import os
import resource
from types import SimpleNamespace
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from jgdn.device import store
from jgdn.device.compiler import Compiler, Program
from jgdn.model.sharding import make_mesh


@pytest.fixture
def compiles(tmp_path):
    """Whether a start has to compile a program."""

    def run(identity="", size=3, **limit):
        traced, whole = [], NamedSharding(make_mesh(1), P())
        x = jax.ShapeDtypeStruct((size,), "f", sharding=whole)
        program = Program(("double",), lambda _, x: traced.append(x) or 2 * x, (x,), whole)
        compiler = Compiler(
            make_mesh(1), exact=True, store=store.Store(tmp_path, jax.devices()[:1], **limit), identity=identity
        )
        assert compiler.start(program).result()(jnp.ones(size)).tolist() == [2] * size
        return bool(traced)

    return run


def test_a_stored_program_is_not_traced_again_unless_it_changed(compiles):
    assert [compiles(), compiles(), compiles(size=4), compiles("other"), compiles()] == [True, False, True, True, False]


@pytest.mark.parametrize("package", ["jax", "jaxlib", "jax-cuda13-pjrt", "nvidia-cublas", "flax"])
def test_another_version_of_anything_that_compiles_it_is_another_program(compiles, monkeypatch, package):
    def installed(version):
        monkeypatch.setattr(
            importlib.metadata, "distributions", lambda: [SimpleNamespace(name=package, version=version)]
        )
        store._installation.cache_clear()
        return compiles()

    assert [installed("1"), installed("1"), installed("2")] == [True, False, True]
    store._installation.cache_clear()


def test_so_are_other_flags_and_settings(compiles, monkeypatch):
    compiles()
    with jax.numpy_rank_promotion("warn"):
        assert compiles()
    monkeypatch.setenv("XLA_FLAGS", "--xla_cpu_enable_fast_math=false")
    assert compiles()


@pytest.mark.parametrize(
    "damage", [lambda b: b[:50], lambda b: b"", lambda b: b[:-900] + bytes([b[-900] ^ 1]) + b[-899:]]
)
def test_a_damaged_entry_is_replaced(compiles, tmp_path, caplog, damage):
    compiles()
    (file,) = tmp_path.iterdir()
    file.write_bytes(damage(file.read_bytes()))
    assert [compiles(), compiles()] == [True, False]
    assert caplog.text.count("it is damaged") == 1


@pytest.mark.parametrize("fault", [0o777, 0o770, 0o1777, "owner"])
def test_a_folder_that_another_user_could_write_to_is_not_used(tmp_path, monkeypatch, caplog, fault):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (folder := tmp_path / "jgdn" / "programs").mkdir(parents=True, mode=0o755)
    assert store.open_store(jax.devices()[:1]) and not caplog.text
    if fault != "owner":
        folder.chmod(fault)
    elif os.geteuid() == 0:
        os.chown(folder, 65534, -1)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: 65534)
    assert store.open_store(jax.devices()[:1]) is None and "another user" in caplog.text


def test_an_entry_that_others_could_write_to_or_that_was_renamed_is_not_loaded(compiles, tmp_path):
    compiles("a")
    (first,) = tmp_path.iterdir()
    first.chmod(0o666)
    assert [compiles("a"), compiles("a"), compiles("b")] == [True, False, True]
    (second,) = set(tmp_path.iterdir()) - {first}
    first.rename(second)
    assert compiles("b")


def test_a_write_that_fails_leaves_no_file(compiles, tmp_path):
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    save = store.Store.save

    def on_a_full_disk(*arguments):
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, usual[1]))
        try:
            with mock.patch.object(store.log, "warning") as warning:  # pytest's log is a file too
                save(*arguments)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, usual)
        assert "too large" in str(warning.call_args)

    with mock.patch.object(store.Store, "save", on_a_full_disk):
        assert compiles()
    assert not list(tmp_path.iterdir())


def test_the_least_recently_used_entries_go_when_the_folder_is_full(compiles, tmp_path):
    (tmp_path / "notes.txt").write_text("not ours")
    compiles("a"), compiles("b")
    room = {"max_bytes": sum(file.stat().st_size for file in tmp_path.iterdir()) * 5 // 4}
    for file in tmp_path.iterdir():
        os.utime(file, (1, 1))
    assert [compiles(name, **room) for name in "acab"] == [False, True, False, True]
    assert len(list(tmp_path.iterdir())) == 3 and (tmp_path / "notes.txt").exists()
