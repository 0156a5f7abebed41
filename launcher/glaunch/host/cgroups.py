"""What this process's cgroups allow, in version 1 and 2."""

from __future__ import annotations

from collections.abc import Iterator

from glaunch.host.tree import Tree


def cpu_quota(tree: Tree) -> float | None:
    """The tightest limit of this cgroup and those above it, in CPUs."""
    quotas = []
    for folder, is_v2 in _folders(tree, "cpu"):
        if is_v2:
            quota, _, period = (tree.text(f"{folder}/cpu.max") or "").partition(" ")
        else:
            quota = tree.text(f"{folder}/cpu.cfs_quota_us") or ""
            period = tree.text(f"{folder}/cpu.cfs_period_us") or "" if quota.isdecimal() else ""
        if quota.isdecimal() and period.isdecimal() and int(quota) and int(period):
            quotas.append(int(quota) / int(period))
    return min(quotas, default=None)


def memory_limit(tree: Tree) -> int | None:
    """The tightest limit of this cgroup and those above it, in bytes."""
    names = (
        f"{folder}/memory.{'max' if is_v2 else 'limit_in_bytes'}"
        for folder, is_v2 in _folders(tree, "memory")
    )
    return min((int(text) for name in names if (text := tree.text(name) or "").isdecimal()), default=None)


def throttling_file(tree: Tree) -> str | None:
    """The `cpu.stat` of the nearest cgroup that has a quota."""
    for folder, is_v2 in _folders(tree, "cpu"):
        if (tree.text(f"{folder}/cpu.{'max' if is_v2 else 'cfs_quota_us'}") or "-")[0].isdecimal():
            return f"/{folder.lstrip('/')}/cpu.stat"
    return None


def memory_files(tree: Tree) -> list[tuple[int, str]]:
    """For each cgroup that has a limit: that, and its `memory.stat`."""
    found = []
    for folder, is_v2 in _folders(tree, "memory"):
        limit = tree.text(f"{folder}/memory.{'max' if is_v2 else 'limit_in_bytes'}") or ""
        if limit.isdecimal() and int(limit) < 1 << 60:
            found.append((int(limit), f"/{folder.lstrip('/')}/memory.stat"))
    return found


def cpuset(tree: Tree, what: str) -> tuple[int, ...] | None:
    """The allowed `cpus` or `mems`. Only a copy needs this; a live process can ask the kernel."""
    for folder, is_v2 in _folders(tree, "cpuset"):
        if allowed := tree.cpus(f"{folder}/cpuset.{what}{'.effective' if is_v2 else ''}"):
            return allowed
    return None


def _folders(tree: Tree, controller: str) -> Iterator[tuple[str, bool]]:
    """This process's cgroup and those above it, the nearest first, and whether each is of version 2."""
    memberships = [line.split(":", 2) for line in tree.lines("proc/self/cgroup") if line.count(":") >= 2]
    for mount_point, mount_root, is_v2 in _mounts(tree, controller):
        wanted = "" if is_v2 else controller
        paths = [path for _, controllers, path in memberships if wanted in controllers.split(",")]
        path = paths[0] if paths else tree.text("proc/self/cpuset") or "/"
        # In a container, the mount starts at the container's own cgroup.
        if f"{path}/".startswith(f"{mount_root}/"):
            path = path[len(mount_root) :]
        parts = [part for part in path.split("/") if part and part != ".."]
        for depth in range(len(parts), -1, -1):
            yield "/".join((mount_point, *parts[:depth])), is_v2


def _mounts(tree: Tree, controller: str) -> list[tuple[str, str, bool]]:
    rows = []
    for line in tree.lines("proc/self/mountinfo"):
        own, _, common = (
            (half.split() for half in line.partition(" - ")) if "cgroup" in line else ([], [], [])
        )
        if len(own) > 4 and len(common) > 2:
            rows.append((own[4], own[3].rstrip("/"), common[0], common[2]))
    if not rows:
        tables = (line.split() for line in tree.lines("proc/mounts"))
        rows = [(words[1], "", words[2], words[3]) for words in tables if len(words) > 3]
    if not rows:
        rows = [
            ("sys/fs/cgroup", "", "cgroup2", ""),
            (f"sys/fs/cgroup/{controller}", "", "cgroup", controller),
        ]
    return [
        (point, root, kind == "cgroup2")
        for point, root, kind, options in rows
        if kind == "cgroup2" or (kind == "cgroup" and controller in options.split(","))
    ]
