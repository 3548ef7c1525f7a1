"""The mount plan, which maps sandbox paths to mounts. It is independent of the OS and of bubblewrap."""

import enum
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple


class MountType(enum.Enum):
    READ = "read"
    WRITE = "write"
    HIDDEN = "hidden"  # the name is listed, but cannot be opened
    SYMLINK = "link"  # a symlink, mounted unresolved: `source` is the link, not its target
    OVERLAY = "layered"  # an overlay: the user's directory under a private upper layer
    PRIVATE = "private"  # a private directory that replaces the user's


class MountOrigin(enum.Enum):
    """Why a mount is in the plan. Policy branches on this, never on the label in `Mount.reason`."""

    OTHER = "other"  # no policy depends on the origin
    HOME = "home"  # an entry of the user's home directory, under `--reads local`
    RULE = "rule"  # a hide or protect rule, or an exemption from one
    UNSCANNED = "unscanned"  # a directory that is masked until it has been scanned for secrets
    IPC = "ipc"  # a FIFO or socket of a host process


class Mount(NamedTuple):
    """The content at and below a sandbox path. The agent can neither remove nor rename a mount.

    The sandbox path and `source` are absolute, and only their last component may be a symlink.
    """

    kind: MountType
    source: str | None = None  # the host path, if it differs from the sandbox path
    reason: str = ""  # the label that `doctor` displays
    layer: str | None = None  # for an overlay: the directory that stores its changes
    optional: bool = False  # if overlays are unsupported: True omits the mount, False makes it read-only
    replacement: str | None = None  # for a hidden file: a copy without credentials, mounted as its mask
    origin: MountOrigin = MountOrigin.OTHER

    @property
    def is_hidden_by_rule(self) -> bool:
        return self.origin is MountOrigin.RULE and self.kind is MountType.HIDDEN


MountPlan = Mapping[str, Mount]

RULE_MOUNTS = {
    MountType.HIDDEN: Mount(MountType.HIDDEN, reason="hidden by a rule", origin=MountOrigin.RULE),
    MountType.READ: Mount(MountType.READ, reason="read only by a rule", origin=MountOrigin.RULE),
    MountType.WRITE: Mount(MountType.WRITE, reason="exempt from a rule", origin=MountOrigin.RULE),
}
UNSCANNED_MASK = Mount(MountType.HIDDEN, reason="not yet searched for secrets", origin=MountOrigin.UNSCANNED)
IPC_MASK = Mount(MountType.HIDDEN, reason="another program's pipe or socket", origin=MountOrigin.IPC)


class ToolSettingsError(NamedTuple):
    """A tool's settings file that is withheld from the sandbox."""

    path: str
    reason: str


class PathScanResult(NamedTuple):
    """The result of scanning the directories that are mounted in the sandbox."""

    roots: tuple[str, ...]  # the workspaces
    work_trees: tuple[str, ...]  # each directory with an entry named .git
    plan: MountPlan  # the base mounts and the rules' mounts, without those of the git guard
    settings_errors: tuple[ToolSettingsError, ...] = ()  # those that no earlier scan has reported


def iter_ancestors(path: str) -> Iterator[str]:
    """Yield the ancestors of `path`, nearest first, excluding /."""
    while path := path.rpartition("/")[0]:
        yield path


def is_in_directory(path: str, directory: str) -> bool:
    """Return whether `path` is `directory` or a descendant of it."""
    return path == directory or path.startswith(directory.rstrip("/") + "/")


def find_mount_point(path: str, plan: MountPlan) -> str | None:
    """Return the nearest mount point in `plan` at or above `path`."""
    while path and path not in plan:
        path = path.rpartition("/")[0]
    return path or None


def get_mount_type(path: str, plan: MountPlan) -> MountType | None:
    """Return the mount type for the host `path`, or None if it is unmounted or has another source."""
    mount_point = find_mount_point(path, plan)
    return plan[mount_point].kind if mount_point and plan[mount_point].source in (None, mount_point) else None


def is_visible(path: str, plan: MountPlan) -> bool:
    return get_mount_type(path, plan) in (
        MountType.READ,
        MountType.WRITE,
        MountType.OVERLAY,
        MountType.SYMLINK,
    )


def get_parent_mount_type(path: str, plan: MountPlan) -> MountType | None:
    """Return the type of the mount that contains the parent of `path`."""
    mount_point = find_mount_point(path.rpartition("/")[0], plan)
    return plan[mount_point].kind if mount_point else None


def needs_placeholder(path: str, plan: MountPlan) -> bool:
    """Return whether `path` is in a private directory. No mount point is created in the user's."""
    return get_parent_mount_type(path, plan) in (None, MountType.PRIVATE)


def list_directories_to_pin(paths: Iterable[str], plan: MountPlan) -> set[str]:
    """Return the directories that the agent could rename to move one of `paths` away from its mount."""
    ancestors = {directory for path in paths for directory in iter_ancestors(path)}
    return {
        directory
        for directory in ancestors
        if directory not in plan and get_mount_type(directory, plan) is MountType.WRITE
    }


def get_mounts_under_masks(previous_plan: MountPlan, plan: MountPlan) -> dict[str, Mount]:
    """Return the previous mounts in directories that `plan` masks. A process may still be using them."""
    return {
        path: mount
        for path, mount in previous_plan.items()
        if get_parent_mount_type(path, plan) is MountType.HIDDEN
    }


def add_masks(plan: MountPlan, masks: MountPlan) -> dict[str, Mount]:
    """Return `plan` with each host path in `masks` masked at every sandbox path that exposes it."""
    masked_plan = dict(plan)
    bind_sources = [
        (mount_point, mount.source)
        for mount_point, mount in plan.items()
        if mount.source and mount.kind is not MountType.PRIVATE
    ]
    for path, mask in sorted(masks.items()):
        if is_visible(path, masked_plan):
            masked_plan[path] = mask
        masked_plan |= {
            mount_point + path[len(source) :]: mask
            for mount_point, source in bind_sources
            if is_in_directory(path, source)
        }
    return masked_plan
