"""The engine plans from the memory that is free: inside a container's limit, and beside other users of the GPU."""

from types import SimpleNamespace

import pytest

import jgdn
from jgdn.common import machine
from jgdn.common.sizes import GIB
from jgdn.device.platform import Platform

VERSION_2 = "0::/pod/app\n", "", "memory.max", "max", "anon"
VERSION_1 = "5:cpu,cpuacct:/\n4:memory:/pod/app\n0::/\n", "memory", "memory.limit_in_bytes", 2**63 - 4096, "total_rss"


@pytest.fixture
def limit(tmp_path, monkeypatch):
    """Puts this process in a cgroup with no limit, inside one that has one."""

    def set_up(names, most, used):
        own, controller, file, unlimited, count = names
        (tmp_path / "own").write_text(own)
        for group, value in [("pod/app", unlimited), ("pod", most)]:
            (folder := tmp_path / controller / group).mkdir(parents=True, exist_ok=True)
            (folder / file).write_text(f"{value}\n")
            (folder / "memory.stat").write_text(f"{count} {used}\nfile {most}\n")
        monkeypatch.setattr(machine, "CGROUPS", tmp_path)
        monkeypatch.setattr(machine, "OWN_CGROUPS", tmp_path / "own")

    return set_up


@pytest.mark.parametrize("names", [VERSION_2, VERSION_1], ids=["version 2", "version 1"])
def test_a_containers_limit_counts_and_its_page_cache_does_not(limit, names):
    limit(names, 300 << 20, 100 << 20)
    assert machine.available_host_memory() == 200 << 20


def test_a_model_that_would_outgrow_its_container_is_refused(limit):
    limit(VERSION_2, 2 * GIB, GIB)
    with pytest.raises(jgdn.EngineError, match=r"does not fit in 0\.90 GiB"):
        jgdn.Engine("0.8B", load_format="dummy")


@pytest.mark.parametrize(
    ("others", "pool", "gib", "could_rise"),
    [(0, 0, 72, True), (0, 72, 72, True), (30, 0, 46.4, False), (30, 40, 46.4, False)],
)
def test_a_gpu_gives_what_others_leave_whether_or_not_jax_has_taken_its_part(
    monkeypatch, others, pool, gib, could_rise
):
    monkeypatch.setattr(machine, "gpu_memory", lambda _: (int((80 - 0.5 - others - pool) * GIB), 80 * GIB))
    stats = {"bytes_limit": 72 * GIB, "bytes_in_use": 0, "pool_bytes": pool * GIB}
    card = SimpleNamespace(platform="gpu", local_hardware_id=0, memory_stats=lambda: stats)
    assert Platform(0, 0.9).available([card], 0.9) == (pytest.approx(gib * GIB, abs=2**26), could_rise)
