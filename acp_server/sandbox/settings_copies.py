"""Give the sandbox copies of tools' settings files without their credentials.

Where the original would be absent, the copy is mounted at its path. Where it would be visible, the copy
is its mask. A file that cannot be filtered is withheld.
"""

import contextlib
import filecmp
import os
from collections.abc import Callable, Iterable

from acp_server.fs.descriptors import closing
from acp_server.sandbox import kernel
from acp_server.sandbox.plan import (
    RULE_MOUNTS,
    Mount,
    MountPlan,
    MountType,
    ToolSettingsError,
    needs_placeholder,
)
from acp_server.sandbox.read_only_binds import ReadOnlyBinds
from acp_server.sandbox.settings_files import ToolSettingsFile
from acp_server.sandbox.settings_formats import CredentialError, FilterMethod, LimitError, SettingsFilter

_MAX_FILE_BYTES = 256 * 1024
_BACKUP_SUFFIXES = ("~", ".bak", ".old", ".orig", ".save")
_COPY_REASON = "your tool settings, without credentials"
_MASK = Mount(MountType.HIDDEN, reason="tool settings that may contain credentials")


class SettingsCopies:
    def __init__(self, binds: ReadOnlyBinds, output_directory: str) -> None:
        self._binds, self._output_directory = binds, output_directory
        self.keep_proxies = False  # true if the sandbox shares the host's network
        self._results: dict[
            tuple[object, ...], str | ToolSettingsError
        ] = {}  # by path, format and file version
        self._errors: dict[ToolSettingsError, bool] = {}  # the value is whether it has been reported

    def build_mounts(
        self, files: Iterable[ToolSettingsFile], plan: MountPlan, is_exempt: Callable[[str, str], bool]
    ) -> tuple[dict[str, Mount], dict[str, Mount]]:
        """Return the copies to add to `plan`, and the masks by real path.

        `is_exempt` gets a file's path and real path, and is true if an option decides its visibility.
        """
        copies, masks = {}, {}
        for path, method, is_provided in {file.path: file for file in files}.values():
            chain = self._binds.links.resolve_path(path)
            if not chain or not os.path.isfile(chain.target) or is_exempt(path, chain.target):
                continue
            is_absent = needs_placeholder(path, plan)
            if is_absent and not is_provided:
                continue
            copy = self._get_copy(chain.target, method) if method else None
            if copy and is_absent:
                copies[path] = Mount(MountType.READ, copy, _COPY_REASON)
            if not copy:
                masks[chain.target] = _MASK
            elif is_provided or not _has_same_content(copy, chain.target):
                masks[chain.target] = Mount(MountType.HIDDEN, reason=_COPY_REASON, replacement=copy)
            for backup in (chain.target + suffix for suffix in _BACKUP_SUFFIXES):
                if os.path.isfile(backup) and not os.path.islink(backup) and not is_exempt(backup, backup):
                    masks[backup] = _MASK
        return copies, masks

    def build_project_masks(self, paths: Iterable[str]) -> dict[str, Mount]:
        """Return masks for the .npmrc files at `paths`, which the secrets preset hides."""
        # They remain MountType.HIDDEN, so the git guard keeps the copies out of commits.
        copies = {path: self._get_copy(path, SettingsFilter.filter_npmrc) for path in paths}
        return {
            path: RULE_MOUNTS[MountType.HIDDEN]._replace(replacement=copy)
            for path, copy in copies.items()
            if copy
        }

    def pop_errors(self) -> tuple[ToolSettingsError, ...]:
        """Return each error once."""
        errors = tuple(error for error, is_reported in self._errors.items() if not is_reported)
        self._errors |= dict.fromkeys(errors, True)
        return errors

    def _get_copy(self, path: str, method: FilterMethod) -> str | None:
        try:
            with (
                closing(os.open("/", os.O_PATH)) as root_fd,
                closing(kernel.open_without_symlinks(root_fd, path, os.O_RDONLY | os.O_NONBLOCK)) as fd,
            ):
                status = os.fstat(fd)
                key = path, method, status.st_ino, status.st_size, status.st_ctime_ns
                if key not in self._results:
                    self._results[key] = self._write_copy(path, method, os.read(fd, _MAX_FILE_BYTES + 1))
        except PermissionError, FileNotFoundError:
            return None  # the user's tools cannot read it either
        except OSError as error:
            self._errors.setdefault(ToolSettingsError(path, f"copying it failed ({error.strerror})"), False)
            return None
        if isinstance(result := self._results[key], ToolSettingsError):
            self._errors.setdefault(result, False)
            return None
        return result

    def _write_copy(self, path: str, method: FilterMethod, content: bytes) -> str | ToolSettingsError:
        if len(content) > _MAX_FILE_BYTES:
            return ToolSettingsError(path, f"it is larger than {_MAX_FILE_BYTES} bytes")
        if b"\0" in content:  # in UTF-16, no pattern would match a credential
            return ToolSettingsError(path, "it is not UTF-8 text")
        settings_filter = SettingsFilter(self._binds.home, keep_proxies=self.keep_proxies)
        try:
            output = method(settings_filter, content.decode("utf-8-sig", "surrogateescape"))
            data = output.encode(errors="surrogateescape")
        except CredentialError:
            return ToolSettingsError(path, "it contains a credential that cannot be removed from it")
        except LimitError as error:
            return ToolSettingsError(path, str(error))
        except ValueError, RecursionError:  # a parser's message could quote a credential
            return ToolSettingsError(path, "its syntax is invalid")
        if not self._binds.links.was_writable(path):
            for ca_file in settings_filter.ca_files:
                self._expose_ca_file(os.path.expanduser(ca_file))
        with open(copy := f"{self._output_directory}/settings-{len(self._results)}", "wb") as file:
            file.write(data)
        return copy

    def _expose_ca_file(self, path: str) -> None:
        if os.path.isabs(path) and os.path.isfile(path) and os.access(path, os.R_OK):
            with open(path, "rb") as file:
                content = file.read()
            if b"BEGIN CERTIFICATE" in content and b"PRIVATE KEY" not in content:
                self._binds.expose(path, "a CA bundle in your tool settings")


def _has_same_content(copy: str, original: str) -> bool:
    with contextlib.suppress(OSError):
        return filecmp.cmp(copy, original, shallow=False)
    return False
