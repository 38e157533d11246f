"""How much memory a job holds, and how much the machine has to spare."""

import contextlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

_CONTROL_GROUPS = Path("/sys/fs/cgroup")
_OWN_GROUPS = Path("/proc/self/cgroup")
# For each version of control groups: its folder, its limit, its use, and the part that is cache.
_VERSION_1 = "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_(?:in)?active_file"
_VERSION_2 = "", "memory.max", "memory.current", "(?:in)?active_file"


def at_start(root: psutil.Process) -> int:
    """The bytes that a new fork shares with the warm process. They are not the student's."""
    if sys.platform != "linux":
        return 0
    return _kilobyte_lines(f"/proc/{root.pid}/status", "RssAnon")


def exceeds(processes: list[psutil.Process], limit: int) -> bool:
    """Resident size is quick to read but counts torch once in each fork, so it only screens."""
    resident = 0
    for process in processes:
        with contextlib.suppress(psutil.Error):
            resident += process.memory_info().rss
    if resident <= limit or sys.platform != "linux":
        return resident > limit
    # A page that several processes share counts once in the sum of their proportional sizes.
    paths = (f"/proc/{process.pid}/smaps_rollup" for process in processes)
    return sum(_kilobyte_lines(path, "Pss_Anon|Pss_Shmem|SwapPss") for path in paths) > limit


def available() -> int:
    """The bytes that can be used without swapping, within the limit of a container if any."""
    return min([psutil.virtual_memory().available, *_room_in_control_groups()])


def _kilobyte_lines(path: str, names: str) -> int:
    try:
        text = Path(path).read_text(encoding="utf-8", errors="replace")
    except OSError:  # the process has ended
        return 0
    return 1024 * _sum_of_lines(text, f"(?:{names}):")


def _sum_of_lines(text: str, start: str) -> int:
    return sum(map(int, re.findall(rf"^{start}\s+(\d+)", text, re.M)))


def _room_in_control_groups() -> Iterator[int]:
    lines = _OWN_GROUPS.read_text(encoding="utf-8").splitlines() if _OWN_GROUPS.exists() else []
    for line in lines:
        _, controllers, name = line.split(":", 2)
        if controllers not in ("", "memory"):
            continue
        mount, limit_file, use_file, cache_lines = _VERSION_1 if controllers else _VERSION_2
        group = Path(name.lstrip("/"))
        for folder in (_CONTROL_GROUPS / mount / each for each in (group, *group.parents)):
            with contextlib.suppress(OSError, ValueError):  # it is out of sight, or has no limit
                limit, use = (int((folder / file).read_bytes()) for file in (limit_file, use_file))
                cache = _sum_of_lines((folder / "memory.stat").read_text("ascii"), cache_lines)
                yield limit - use + cache
