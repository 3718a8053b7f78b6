"""Threads and memory follow the job's CPU set and cgroup."""

import json
import os
import sys

import pytest

from monai_triton import allowance
from tests.server.cli.jobs import confined, without_thread_settings
from tests.support import run

GB = 2**30
JOB = "slurm/uid_7/job_12"
CGROUPS = {
    "version 2, with the limits above the task": (
        f"0::/{JOB}/task_0",
        {
            f"{JOB}/task_0/cpu.max": "max 100000",
            f"{JOB}/task_0/memory.max": "max",
            f"{JOB}/cpu.max": "125000 50000",
            f"{JOB}/memory.max": GB,
            "slurm/cpu.max": "800000 100000",
            "slurm/memory.max": 2 * GB,
        },
    ),
    "version 1, beside an empty version 2": (
        f"5:cpuset:/other\n4:memory:/{JOB}/step_0\n3:cpu,cpuacct:/{JOB}\n0::/",
        {
            f"cpu/{JOB}/cpu.cfs_quota_us": 300000,
            f"cpu/{JOB}/cpu.cfs_period_us": 100000,
            "cpu/cpu.cfs_quota_us": -1,
            "cpu/cpu.cfs_period_us": 100000,
            "cpu/other/cpu.cfs_quota_us": 100000,
            "cpu/other/cpu.cfs_period_us": 100000,
            f"memory/{JOB}/step_0/memory.limit_in_bytes": 9223372036854771712,
            f"memory/{JOB}/memory.limit_in_bytes": GB,
        },
    ),
    "a container, which sees its own cgroup as the top": (
        "4:memory:/docker/x\n3:cpu:/docker/x",
        {
            "cpu/cpu.cfs_quota_us": 300000,
            "cpu/cpu.cfs_period_us": 100000,
            "memory/memory.limit_in_bytes": GB,
        },
    ),
}
# What each library takes, in a process that starts as our commands do.
LIBRARIES = """
from monai_triton import allowance
allowance.limit_threads()
import json, numpy, SimpleITK, threadpoolctl, torch
pools = [pool["num_threads"] for pool in threadpoolctl.threadpool_info()]
threads = {*pools, torch.get_num_threads(), SimpleITK.ProcessObject.GetGlobalDefaultNumberOfThreads()}
print(json.dumps([sorted(threads), allowance.usable_memory(), allowance.scans_at_once()]))
"""


@pytest.fixture
def node(monkeypatch):
    """Of 64 cores, of which the job has 16."""
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))
    monkeypatch.setattr(os, "environ", without_thread_settings())


@pytest.mark.parametrize("kind", CGROUPS)
def test_the_tightest_limit_counts(node, tmp_path, kind):
    assert allowance.usable_cores(tmp_path) == 16 and allowance.usable_memory(tmp_path) > GB
    membership, limits = CGROUPS[kind]
    files = {f"sys/fs/cgroup/{name}": value for name, value in limits.items()}
    for name, value in (files | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{value}\n")
    assert (allowance.usable_cores(tmp_path), allowance.usable_memory(tmp_path)) == (3, GB)


@pytest.mark.parametrize(
    ("cores", "own", "added"),
    [(16, None, ["16", "16"]), (16, "", ["16", "16"]), (16, "40", ["40"]), (64, None, [])],
)
def test_the_users_own_number_of_threads_wins(node, monkeypatch, cores, own, added):
    monkeypatch.setattr(allowance, "usable_cores", lambda: cores)
    os.environ.update({} if own is None else {"OMP_NUM_THREADS": own})
    allowance_adds = allowance.thread_variables()
    assert list(allowance_adds.values()) == added
    assert not (own and "OMP_NUM_THREADS" in allowance_adds)


@pytest.mark.parametrize(
    ("cores", "memory", "servers", "scans"),
    [
        (8, 64 * GB, 1, 3),
        (8, 64 * GB, 4, 6),
        (1, 64 * GB, 1, 2),
        (8, 2 * GB, 4, 2),
        (8, GB // 2, 1, 1),
    ],
)
def test_a_small_job_works_on_fewer_scans(monkeypatch, cores, memory, servers, scans):
    monkeypatch.setattr(allowance, "usable_cores", lambda: cores)
    monkeypatch.setattr(allowance, "usable_memory", lambda: memory)
    assert allowance.scans_at_once(servers) == scans


def taken(*before):
    done = run(*before, sys.executable, "-c", LIBRARIES, env=without_thread_settings())
    return json.loads(done.stdout)


@pytest.mark.slow
def test_the_libraries_follow_a_real_cpu_set():
    assert taken("taskset", "-c", min(os.sched_getaffinity(0)))[0] == [1]


@pytest.mark.slow
def test_the_libraries_follow_a_real_cgroup():
    with confined(1, 3 * GB // 2) as within:
        assert taken(*within) == [[1], 3 * GB // 2, 1]
