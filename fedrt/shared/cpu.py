"""The number of CPU cores that this process may use."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

CGROUP_MEMBERSHIP_FILE = Path("/proc/self/cgroup")
CGROUP_DIRECTORY = Path("/sys/fs/cgroup")


def count_available_cores() -> int:
    """Return the minimum of the CPU affinity, OMP_NUM_THREADS and every cgroup CPU quota."""
    limits = [os.process_cpu_count() or 1, *_iter_cgroup_quotas()]
    # The variable may list a count for each nesting level, outermost first.
    with suppress(ValueError):
        if (thread_count := int(os.environ.get("OMP_NUM_THREADS", "").partition(",")[0])) > 0:
            limits.append(thread_count)
    return max(1, min(limits))


def _iter_cgroup_quotas() -> Iterator[int]:
    """Yield the core quotas of this cgroup and its ancestors. Round down to avoid throttling."""
    try:
        memberships = CGROUP_MEMBERSHIP_FILE.read_text(errors="surrogateescape").splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, cgroup_path = membership.split(":", 2)
        if not controllers:  # cgroup v2
            mount, file_names = CGROUP_DIRECTORY, ["cpu.max"]
        elif "cpu" in controllers.split(","):
            mount, file_names = CGROUP_DIRECTORY / "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        cgroup = Path(cgroup_path.lstrip("/"))
        for directory in (cgroup, *cgroup.parents):
            with suppress(OSError, ValueError):  # without a quota: no file, `max` or -1
                text = " ".join((mount / directory / name).read_text() for name in file_names)
                quota_us, period_us = map(int, text.split())
                if quota_us > 0:
                    yield quota_us // period_us
