"""How much memory a large case may take."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


def _bytes_in(file: str, name: str) -> int | None:
    with suppress(OSError):
        if found := re.search(rf"^{name}:\s*(\d+) kB", Path(file).read_text(), re.MULTILINE):
            return int(found[1]) * 1024
    return None


def free_bytes(device: str | None) -> int | None:
    """None where the system does not say."""
    if device and device != "cpu":
        import torch

        module = getattr(torch, device.partition(":")[0], None)
        return int(module.mem_get_info(device)[0]) if module and hasattr(module, "mem_get_info") else None
    free = _bytes_in("/proc/meminfo", "MemAvailable")
    # A container may have a lower limit.
    with suppress(OSError, ValueError):
        limit, used = (int(Path(f"/sys/fs/cgroup/memory.{name}").read_text()) for name in ("max", "current"))
        return min(free or limit, limit - used)
    return free


@contextmanager
def within_free_memory(device: str | None) -> Iterator[None]:
    """Linux kills a process that takes too much. Under a limit, the allocation raises, as on a device."""
    held = _bytes_in("/proc/self/status", "VmData") if device in (None, "cpu") else None
    if held is None or (free := free_bytes(device)) is None:
        yield
        return
    import resource

    before = resource.getrlimit(resource.RLIMIT_DATA)
    limits = [held + free * 9 // 10, *(each for each in before if each != resource.RLIM_INFINITY)]
    resource.setrlimit(resource.RLIMIT_DATA, (min(limits), before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)


def ran_out(error: Exception) -> bool:
    return isinstance(error, MemoryError) or bool(re.search("out of memory|allocate memory", str(error)))
