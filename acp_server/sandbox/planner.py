"""Apply the rule matches to the base mounts. This module does no I/O: `plan_builder.py` scans the disk."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from acp_server.sandbox.plan import (
    IPC_MASK,
    RULE_MOUNTS,
    Mount,
    MountOrigin,
    MountPlan,
    MountType,
    add_masks,
    get_mount_type,
    is_visible,
    iter_ancestors,
)

INTERNAL_REASON = "acp-server's own"


class RuleMatches(NamedTuple):
    """The paths on disk to which a rule applies. All are real paths."""

    rule_mounts: MountPlan  # paths whose access differs from that of their parent
    hidden: MountPlan  # additional masks: targets of hidden symlinks, and system secrets
    read_only: MountPlan  # applied only where writable: targets of protected symlinks, and acp-server's logs
    sockets: Collection[str]  # on which a host process listens
    allowed_sockets: Collection[str]  # sockets and FIFOs that the user has granted
    reachable_paths: Sequence[str]  # must be accessible even inside a hidden directory
    entries: Mapping[str, Sequence[str]]  # of each hidden ancestor of `reachable_paths`
    private_paths: Sequence[str]  # acp-server's state and config, which no option unmasks


def apply_rules(
    base_mounts: MountPlan, matches: RuleMatches, *, has_private_network: bool
) -> dict[str, Mount]:
    """Each step overrides the previous ones."""
    plan = {
        **base_mounts,
        **{path: mount for path, mount in matches.rule_mounts.items() if mount.kind is not MountType.HIDDEN},
    }
    for path, mount in matches.read_only.items():
        if get_mount_type(path, plan) is MountType.WRITE:
            plan[path] = mount

    hidden = {
        path: mount for path, mount in matches.rule_mounts.items() if mount.kind is MountType.HIDDEN
    } | dict(matches.hidden)
    # In the host's network namespace, a socket in a writable directory may belong to the agent.
    hidden |= {
        path: IPC_MASK
        for path in matches.sockets
        if has_private_network or get_mount_type(path, plan) is not MountType.WRITE
    }
    hidden = {
        path: mount
        for path, mount in hidden.items()
        if not (mount.origin is MountOrigin.IPC and path in matches.allowed_sockets)
    }

    # Unmask each hidden ancestor of a reachable path, and mask its other entries instead.
    for path in [path for path in matches.reachable_paths if path not in hidden]:
        for directory in reversed(list(iter_ancestors(path))):
            if directory in hidden and hidden[directory].is_hidden_by_rule and is_visible(directory, plan):
                mask = hidden.pop(directory)
                plan[directory] = RULE_MOUNTS[MountType.READ]
                hidden |= {entry: mask for entry in matches.entries[directory] if entry not in plan}

    return add_masks(
        plan, hidden | dict.fromkeys(matches.private_paths, Mount(MountType.HIDDEN, reason=INTERNAL_REASON))
    )
