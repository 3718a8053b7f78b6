"""How much of the machine this process may use: a job's CPU set and cgroup count, and not the node."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

_ROOT = Path("/")
_BYTES_A_SCAN = 2**30  # in the client and in shared memory, for a large CT
# torch, MKL, OpenBLAS and the native kernels follow the first variable, and SimpleITK the second.
_OPENMP, _ITK = "OMP_NUM_THREADS", "ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS"


def usable_cores(root: Path = _ROOT) -> int:
    """Return the number of cores that this process may keep busy."""
    counts = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else _all_cores()]
    for group in _cgroups("cpu", root):
        quota = _numbers(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if len(quota) == 2:  # with no quota, there is only a period
            counts.append(math.ceil(quota[0] / quota[1]))
    return min(counts)


def usable_memory(root: Path = _ROOT) -> int:
    """Return the machine's memory in bytes, or the tightest limit of this process's cgroups."""
    known = hasattr(os, "sysconf")
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if known else 2**63]
    for group in _cgroups("memory", root):
        limits += _numbers(group, "memory.max", "memory.limit_in_bytes")
    return min(limits)


def scans_at_once(servers: int = 1) -> int:
    """Return how many scans to work on: one for each server, one to read and one to write."""
    return max(1, min(servers + min(2, usable_cores()), usable_memory() // _BYTES_A_SCAN))


def thread_variables() -> dict[str, str]:
    """Return what the environment lacks to keep the libraries' threads within the allowance."""
    cores, own = usable_cores(), os.environ.get(_OPENMP, "")
    if not own and cores >= _all_cores():
        return {}  # the libraries choose better, since they know which cores share their hardware
    threads = own if own.isdecimal() else str(cores)
    return {name: threads for name in (_OPENMP, _ITK) if not os.environ.get(name)}


def limit_threads() -> None:
    """Apply `thread_variables` to this process's children, and to the libraries that it imports later."""
    os.environ.update(thread_variables())


def _all_cores() -> int:
    return os.cpu_count() or 1


def _cgroups(controller: str, root: Path) -> Iterator[Path]:
    """Yield the folders of this process's cgroup and of all above it, in version 1 or 2."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            top = root / "sys/fs/cgroup" / (controller if controllers else "")
            group = Path(path.lstrip("/"))
            yield from (top / folder for folder in (group, *group.parents))


def _numbers(group: Path, *names: str) -> list[int]:
    """Return the numbers in these files, without the `max` or `-1` that stands for no limit."""
    return [int(word) for name in names for word in _text(group / name).split() if word.isdecimal()]


def _text(file: Path) -> str:
    try:
        return file.read_text(errors="replace")
    except OSError:
        return ""
