"""A container's limits, read from mock control groups."""

import pytest
import torch
from support import FIXTURES

import framekiln
from framekiln.aot import machine
from framekiln.runtime.execution import quota

ONE_CORE = {"cpu.max": "100000 100000"}


@pytest.fixture
def limit(tmp_path, monkeypatch):
    """A machine of 16 cores, with as many threads. Returns a function that writes its control groups."""
    threads = [16]
    monkeypatch.setattr(quota, "_CGROUP", tmp_path)
    monkeypatch.setattr(quota, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(quota, "_visible", lambda: set(range(16)))
    monkeypatch.setattr(torch, "get_num_interop_threads", lambda: 16)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads[-1])
    monkeypatch.setattr(torch, "set_num_threads", threads.append)
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    quota.fit_threads_to_quota.cache_clear()

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return write


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 16),
        (ONE_CORE, 1),
        ({"cpu.max": "max 100000"}, 16),
        ({"cpu.max": "50000 100000"}, 1),
        ({"cpu.max": "250000 100000"}, 3),
        ({"cpu.max": "6400000 100000"}, 16),
        ({"cpu/cpu.cfs_quota_us": 200000, "cpu/cpu.cfs_period_us": 100000}, 2),
        ({"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 16),
        ({"membership": "0::/a/b", "a/cpu.max": "200000 100000", "a/b/cpu.max": "400000 100000"}, 2),
        ({"membership": "3:cpu,cpuacct:/a", "cpu/a/cpu.cfs_quota_us": 400000, "cpu/a/cpu.cfs_period_us": 100000}, 4),
    ],
)
def test_threads_follow_the_quota(limit, files, cores):
    limit(files)
    quota.fit_threads_to_quota()
    assert torch.get_num_threads() == cores
    assert quota.cores() == cores


@pytest.mark.parametrize("variable", ["OMP_NUM_THREADS", "MKL_NUM_THREADS"])
def test_a_number_in_the_environment_stays(limit, monkeypatch, variable):
    limit(ONE_CORE)
    monkeypatch.setenv(variable, "16")
    quota.fit_threads_to_quota()
    assert torch.get_num_threads() == 16


def test_a_number_given_to_torch_stays(limit):
    limit(ONE_CORE)
    torch.set_num_threads(3)
    quota.fit_threads_to_quota()
    assert torch.get_num_threads() == 3


def test_onnx_programs_load_within_the_quota(limit):
    limit(ONE_CORE)
    framekiln.load(FIXTURES / "release-0.1.0" / "nano-onnx")
    assert torch.get_num_threads() == 1


def test_inductor_programs_load_within_the_quota(text_bundle, limit):
    limit(ONE_CORE)
    framekiln.load(text_bundle)
    assert torch.get_num_threads() == 1


@pytest.mark.parametrize("file", ["memory.max", "memory/memory.limit_in_bytes", "service/memory.max"])
def test_memory_follows_the_limit(limit, file):
    limit({"membership": "0::/service", file: 2**28})
    assert machine.memory() == 2**28
