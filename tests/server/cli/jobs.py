"""What a cluster does to a job: it gives it a cgroup, and signals all of its processes."""

import contextlib
import errno
import os
import secrets
from pathlib import Path

import psutil
import pytest

from benchmarks.serve import wait_until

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
