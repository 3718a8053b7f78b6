"""Helpers for jobs as a cluster runs them: their cgroups, their signals and their cases."""

import contextlib
import errno
import os
import secrets
import shutil
from pathlib import Path

import nibabel
import psutil
import pytest

from benchmarks.serve import wait_until
from tests.support import dice, save_nifti
from tests.support.cohort import block
from tests.support.study import column, write_manifest

_CGROUPS = Path("/sys/fs/cgroup")


@contextlib.contextmanager
def confined(cores, memory_bytes):
    """Gives the words that start a command a level below new cgroups with these limits.

    They lie within this process's own. Version 2 lets no such cgroup pass its controllers on.
    """
    limits = {
        "cpu": {"cpu.cfs_period_us": 100_000, "cpu.cfs_quota_us": int(cores * 100_000)},
        "memory": {"memory.limit_in_bytes": memory_bytes},
    }
    lines = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    own = {name: path.lstrip("/") for _, names, path in lines for name in names.split(",")}
    joins = []
    with contextlib.ExitStack() as stack:
        try:
            for controller, files in limits.items():
                job = _CGROUPS / controller / own[controller] / f"test_job_{secrets.token_hex(4)}"
                for folder in (job, job / "step"):
                    folder.mkdir()
                    stack.callback(wait_until, lambda folder=folder: _removed(folder))
                for name, value in files.items():
                    (job / name).write_text(str(value))
                joins.append(f"echo $$ > {job}/step/cgroup.procs")
        except (KeyError, OSError):
            pytest.skip("no cgroup of version 1 can be made here")
        yield ["sh", "-ec", "; ".join([*joins, 'exec "$@"']), "sh"]


def _removed(cgroup):
    try:
        cgroup.rmdir()
    except OSError as error:
        return error.errno != errno.EBUSY
    return True


def without_thread_settings():
    return {name: value for name, value in os.environ.items() if not name.endswith("_THREADS")}


def signal_all(process, number):
    """Children first, which is the worst order. Gives the processes."""
    family = [
        *psutil.Process(process.pid).children(recursive=True)[::-1],
        psutil.Process(process.pid),
    ]
    for member in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            member.send_signal(number)
    return family


_GATE = """
import itertools, os, pathlib, time

calls, execute = itertools.count(1), TritonPythonModel.execute
gate = pathlib.Path({folder!r}, "gate_" + os.environ.get("SLURM_ARRAY_TASK_ID", ""))

def when_let_through(self, requests):
    call = 0 if "probe" in requests[0].parameters() else next(calls)
    while gate.exists() and call > gate.stat().st_size:
        time.sleep(0.02)
    return execute(self, requests)

TritonPythonModel = type("TritonPythonModel", (TritonPythonModel,), {{"execute": when_let_through}})
"""


def gated(repository, top):
    """Gives a copy of `bright`'s repository, in which `let_through` can hold a job at its work."""
    models = shutil.copytree(repository, top / "models")
    with (models / "bright/1/model.py").open("a") as file:
        file.write(_GATE.format(folder=str(top)))
    return models


def let_through(top, scans, task=""):
    """The job with this SLURM_ARRAY_TASK_ID gets that many scans done, and then waits."""
    with (top / f"gate_{task}").open("a") as gate:
        gate.truncate(scans)


def write_cases(top, count):
    """Gives the manifest. Case N has the scan `block(N % 5)`, with a voxel that sets it apart."""
    for number in range(count):
        scan = block(number % 5)
        scan.voxels[0, 0, 0] = -number
        save_nifti(scan, top / f"scans/s{number}.nii.gz")
    rows = [(f"c{number}", f"scans/s{number}.nii.gz") for number in range(count)]
    return write_manifest(top / "cases.csv", ("case", "image"), *rows)


def assert_whole(folder, count):
    assert column(folder, "error") == {f"c{number}": "" for number in range(count)}
    for number in range(count):
        mask = nibabel.load(folder / f"c{number}_mask.nii.gz").dataobj
        assert dice(mask, block(number % 5).voxels > 50) == 1
