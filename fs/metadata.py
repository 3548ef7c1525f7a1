"""Copies ownership, mode and extended attributes from a file to its replacement.

Only root can change a file's owner, so the replacement may have a different owner or group. A user or group
that would lose access gets an ACL entry. If ACLs are unsupported, the write is denied.
"""

import errno
import os
import pwd
import stat
import struct

from acp_server.fs.errors import FsError, quote
from acp_server.fs.file_reader import FileReader

_NOT_PERMITTED_ERRNOS = (errno.EPERM, errno.EACCES, errno.ENOTSUP, errno.EINVAL, errno.ENODATA)

# Linux stores an ACL as a version followed by (tag, permissions, id) entries: see posix_acl_xattr.h.
_ACL_XATTR = "system.posix_acl_access"
_ACL_VERSION = struct.pack("<I", 2)
_ACL_ENTRY = struct.Struct("<HHI")
_NO_ID = 0xFFFFFFFF
_NAMED_USER, _NAMED_GROUP = 0x02, 0x08
_OWNER, _GROUP, _MASK, _OTHERS = ((tag, _NO_ID) for tag in (0x01, 0x04, 0x10, 0x20))

_Acl = dict[tuple[int, int], int]  # maps (tag, id) to permission bits


def inherit_metadata(fd: int, existing: FileReader) -> None:
    """Give `fd` the access rights of `existing` and, where permitted, its owner, group and xattrs."""
    old_info, new_info = existing.info, os.fstat(fd)
    if (new_info.st_uid, new_info.st_gid) != (old_info.st_uid, old_info.st_gid):
        for owner, group in ((-1, old_info.st_gid), (old_info.st_uid, -1)):
            with _IgnoreNotPermitted():
                os.fchown(fd, owner, group)
        new_info = os.fstat(fd)
    acl = None
    if hasattr(os, "listxattr"):
        with _IgnoreNotPermitted():
            acl = _copy_attributes(existing.fd, fd)
    mode = stat.S_IMODE(old_info.st_mode)
    if new_info.st_uid != old_info.st_uid:
        mode &= ~stat.S_ISUID
    if new_info.st_gid != old_info.st_gid:
        mode &= ~stat.S_ISGID
    if acl or not _is_access_preserved(old_info, new_info):
        _set_acl(
            fd,
            _add_previous_owner_entries(acl or _mode_to_acl(mode), old_info, new_info),
            existing.resolved.path,
        )
        mode = mode & ~0o777 | os.fstat(fd).st_mode & 0o777  # setting the ACL has set these bits
    with _IgnoreNotPermitted():
        os.fchmod(fd, mode)


def _copy_attributes(old_fd: int, new_fd: int) -> _Acl | None:
    """Copy the extended attributes from `old_fd` to `new_fd`, except the ACL, which is returned."""
    names = set(os.listxattr(old_fd))
    for name in set(os.listxattr(new_fd)) - names:  # such as an ACL inherited from the directory
        with _IgnoreNotPermitted():
            os.removexattr(new_fd, name)
    # File capabilities apply to the old content. The kernel also clears them on write.
    for name in names - {"security.capability", _ACL_XATTR}:
        with _IgnoreNotPermitted():
            os.setxattr(new_fd, name, os.getxattr(old_fd, name))
    if _ACL_XATTR not in names:
        return None
    entries = _ACL_ENTRY.iter_unpack(os.getxattr(old_fd, _ACL_XATTR)[len(_ACL_VERSION) :])
    return {(tag, qualifier): permissions for tag, permissions, qualifier in entries}


def _is_access_preserved(old_info: os.stat_result, new_info: os.stat_result) -> bool:
    """Return whether the old mode grants every user the same access under the ownership in `new_info`."""
    owner, group, others = _split_permissions(old_info.st_mode)
    if new_info.st_gid != old_info.st_gid and group != others:
        return False
    if old_info.st_uid in (new_info.st_uid, 0):
        return True
    return owner == (group if _is_group_member(old_info.st_uid, new_info.st_gid) else others)


def _is_group_member(uid: int, gid: int) -> bool:
    try:
        account = pwd.getpwuid(uid)
    except KeyError:
        return False
    return gid in os.getgrouplist(account.pw_name, account.pw_gid)


def _split_permissions(mode: int) -> tuple[int, int, int]:
    return mode >> 6 & 7, mode >> 3 & 7, mode & 7


def _mode_to_acl(mode: int) -> _Acl:
    return dict(zip((_OWNER, _GROUP, _OTHERS), _split_permissions(mode), strict=True))


def _add_previous_owner_entries(acl: _Acl, old_info: os.stat_result, new_info: os.stat_result) -> _Acl:
    """Return `acl` with named entries for the previous owner and group."""
    if (new_info.st_uid, new_info.st_gid) == (old_info.st_uid, old_info.st_gid):
        return acl
    # The ACL mask limits the named entries and the group. Apply it now, because it may be widened below.
    mask = acl.pop(_MASK, 7)
    masked_entries = {
        key: permissions & mask for key, permissions in acl.items() if key not in (_OWNER, _OTHERS)
    }
    if new_info.st_uid != old_info.st_uid:
        masked_entries[_NAMED_USER, old_info.st_uid] = acl[_OWNER]
    if new_info.st_gid != old_info.st_gid:
        masked_entries[_NAMED_GROUP, old_info.st_gid] = masked_entries[_GROUP] | masked_entries.get(
            (_NAMED_GROUP, old_info.st_gid), 0
        )
        masked_entries[_GROUP] = masked_entries.get((_NAMED_GROUP, new_info.st_gid), acl[_OTHERS])
    mask = 0
    for permissions in masked_entries.values():
        mask |= permissions
    return acl | masked_entries | {_MASK: mask}


def _set_acl(fd: int, acl: _Acl, path: str) -> None:
    entries = b"".join(
        _ACL_ENTRY.pack(tag, permissions, qualifier) for (tag, qualifier), permissions in sorted(acl.items())
    )
    if hasattr(os, "setxattr"):
        with _IgnoreNotPermitted():
            os.setxattr(fd, _ACL_XATTR, _ACL_VERSION + entries)
            return
    raise FsError(
        "permission_denied",
        f"Replacing {quote(path)} would revoke its owner's or group's access, and no ACL can preserve it",
        "Ask the user to take ownership of the file, or to change it themselves.",
    )


class _IgnoreNotPermitted:
    """Suppresses an `OSError` for an operation that is not permitted or that the file system lacks."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> bool:
        return isinstance(error, OSError) and error.errno in _NOT_PERMITTED_ERRNOS
