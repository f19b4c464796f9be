"""How many threads native code may use."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

from tinygrad_mlp.compiler import blas, installed

MOST_THREADS = 16
# These also hold where threadpoolctl cannot ask the BLAS, as with Apple's.
_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")


def cores() -> int:
    found = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(found, MOST_THREADS)


def standing() -> int:
    """The limit for the life of the process. It is 1 where the changing ones cannot be read."""
    if not installed.has_thread_control():
        return 1
    asked = (os.environ.get(name, "").partition(",")[0] for name in _VARIABLES)
    return max(1, min([cores(), *(int(n) for n in asked if n.isdigit()), *quotas(Path("/"))]))


def changing() -> list[Callable[[], int]]:
    """Each gives the number of threads that a BLAS may use now."""
    libraries = blas.controller().lib_controllers if installed.has_thread_control() else []
    return [library.get_num_threads for library in libraries]


def quotas(root: Path) -> Iterator[int]:
    """The whole cores of CPU time that this process's cgroups, and those above them, allow it."""
    for line in _words(root / "proc/self/cgroup"):
        controllers, _, path = line.partition(":")[2].partition(":")
        if controllers and "cpu" not in controllers.split(","):
            continue
        names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]  # version 1, or 2
        group = Path(path.lstrip("/"))
        for folder in (group, *group.parents):
            words = [
                w for name in names for w in _words(root / "sys/fs/cgroup" / controllers / folder / name)
            ]
            if len(words) == 2 and words[0].isdigit():  # "max" and -1 mean no limit
                yield int(words[0]) // int(words[1])


def _words(file: Path) -> list[str]:
    try:
        return file.read_text(errors="replace").split()
    except OSError:
        return []
