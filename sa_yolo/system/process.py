"""The CPU, core count and memory allocator of this process. It needs no torch, so export runtimes use it too."""

import ctypes
import getpass
import os
import platform
from pathlib import Path

from sa_yolo.core.errors import UserError

THREADS_VARIABLE = "SA_YOLO_THREADS"  # carries `--threads` into child processes

# glibc's mallopt parameter ids
_TRIM_THRESHOLD = -1
_MMAP_THRESHOLD = -3
_MAX_DYNAMIC_THRESHOLD_BYTES = 31 * 2**20


def get_thread_limit() -> int | None:
    """Return the thread count that `--threads` has set, or None."""
    text = os.environ.get(THREADS_VARIABLE, "")
    return max(1, int(text)) if text.isdecimal() else None


def count_usable_cores() -> int:
    """Return the number of cores in this process's CPU affinity, capped by `--threads`."""
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(core_count, get_thread_limit() or core_count)


def describe_cpu(thread_count: int) -> str:
    """Return a description such as "AMD EPYC, 2 threads"."""
    name = platform.processor() or platform.machine()
    cpuinfo_path = Path("/proc/cpuinfo")
    if cpuinfo_path.is_file():
        for line in cpuinfo_path.read_text().splitlines():
            if line.startswith("model name"):
                name = line.partition(":")[2].strip()
                break
    return f"{name}, {thread_count} {'thread' if thread_count == 1 else 'threads'}"


def keep_freed_memory() -> None:
    """Stop glibc from returning large tensors to the OS, whose page faults cost an eighth of a CPU training step.

    The setting is process-wide, so only commands call this.
    """
    if platform.libc_ver()[0] == "glibc":
        set_option = ctypes.CDLL(None).mallopt
        set_option(_MMAP_THRESHOLD, 2**26)
        set_option(_TRIM_THRESHOLD, 2**31 - 1)


def raise_mmap_threshold() -> None:
    """Raise glibc's dynamic mmap threshold. It changes no setting, so the Python API may call it.

    This has much of the effect of `keep_freed_memory`: after freeing a large block, glibc keeps up to twice its size
    for reuse. The block's pages are never touched.
    """
    bytes(_MAX_DYNAMIC_THRESHOLD_BYTES)


def release_freed_memory() -> None:
    """Return glibc's free memory to the OS, before work on Python's own allocator, which cannot reuse it."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def get_login_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # as in a container
        raise UserError("The login name is unavailable, and decisions require one. Give --reviewer NAME.") from None
