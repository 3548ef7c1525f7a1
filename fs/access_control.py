"""Access control (trust, roots and path rules) and the audit event of each operation."""

import contextlib
import errno
import functools
import os
import stat
import time
from collections.abc import Callable, Sequence
from types import TracebackType

import attrs

from acp_server.directories import contains_home
from acp_server.fs.audit import Audit
from acp_server.fs.errors import FsError, OutsideError, as_fs_error, make_os_error, quote
from acp_server.fs.events import AuditEvent, Intent
from acp_server.fs.memory import FileMemory
from acp_server.fs.observation import Observation, PathTrace
from acp_server.fs.paths import Resolver, Root, is_within
from acp_server.fs.resolved_path import PathStep, ResolvedPath
from acp_server.fs.rules.path_rules import PathRules
from acp_server.fs.shell import quote_shell_word
from acp_server.fs.temporary import TEMPORARY_NAMES

# Called with a resolved path outside the roots and whether the access is a write. Returns the name of the
# grant that allows it, or None. It must not consume a one-time approval: do that after the write, if
# `WriteResult.allowed_by` names it.
PermitCallback = Callable[[str, bool], str | None]


@attrs.define
class Caller:
    """The requester: its audit labels, the file versions it has read, and its grants outside the roots."""

    route: str = "library"
    session: str | None = None
    memory: FileMemory | None = None
    permit: PermitCallback | None = None
    # A sandboxed agent cannot see files outside the roots, so it could overwrite one unknowingly. If set, it
    # may replace such a file only if `memory` shows that it has read all of it.
    must_have_read_outside: bool = False
    # Replaces the default hint if --allow-read and --allow-write do not apply.
    outside_hint: str | None = None


class AccessController:
    """Resolves the path of an operation and decides whether the access is allowed."""

    def __init__(
        self,
        roots: Sequence[Root],
        writable: Sequence[Root],
        readable: Sequence[Root],
        rules: PathRules,
        trusted: bool,
        audit: Audit,
    ) -> None:
        all_roots = [*roots, *writable, *readable]
        self.rules = rules.anchor_to(root.path for root in all_roots if root.is_directory)
        self.resolver = Resolver(all_roots, self.rules.check_traversal)
        self.audit = audit
        self._roots = all_roots
        self._writable = [*roots, *writable]
        self._tilde_prefixes = tuple(
            f"{prefix}/~/" for root in roots for prefix in (root.path, root.given_path)
        )
        self._trusted = trusted

    def authorize(
        self, path: str, caller: Caller, event: AuditEvent, steps: list[PathStep] | None = None
    ) -> ResolvedPath:
        writes = event.intent in ("write", "edit")
        self.audit.require_writable()
        if writes and not self._trusted:
            raise FsError(
                "untrusted_workspace", f"The workspace is not trusted, so {quote(path)} is read-only"
            )
        try:
            resolved = self.resolver.resolve(path, follow=not writes, steps=steps)
        except OutsideError as outside_error:
            permit = (
                caller.permit if outside_error.kind == "path_outside_workspace" and path[0] == "/" else None
            )
            permitted = permit and self._resolve_outside(path, writes, permit, event, steps)
            if not permitted:
                raise self._make_outside_error(path, writes, outside_error, caller.outside_hint) from None
            resolved = permitted
        try:
            event.path = resolved.path
            self.rules.check_access(resolved, writes)
            if writes:
                self._check_path_syntax(path, resolved)
                self._check_write(resolved, caller, event)
        except BaseException:
            resolved.close()
            raise
        return resolved

    def require_no_root_within(self, path: str) -> None:
        """Deny creating or moving `path` if it is a root or an ancestor of one."""
        if any(is_within(root.path, path) for root in self._roots):
            raise FsError("permission_denied", f"{quote(path)} is or contains a workspace root")

    def trace_path(self, path: str, *, is_permitted: bool = False) -> PathTrace:
        """Return the components of `path` that an observer may see. Emits no audit event."""
        trace, is_authorized = PathTrace(), False
        resolver = self._unconfined_resolver if is_permitted else self.resolver
        with contextlib.suppress(FsError, OSError), resolver.resolve(path, steps=trace.steps) as resolved:
            self.rules.check_access(resolved, writes=False)
            trace.read_content(resolved)
            is_authorized = True
        self.remove_hidden_steps(trace, is_authorized=is_authorized)
        return trace

    def remove_hidden_steps(self, trace: PathTrace, *, is_authorized: bool) -> None:
        trace.remove_hidden_steps(self._contains_path, self.rules.is_hidden, is_authorized=is_authorized)

    def _contains_path(self, path: str) -> bool:
        return any(root.contains_path(path) for root in self._roots)

    def _check_path_syntax(self, path: str, resolved: ResolvedPath) -> None:
        if path.endswith(("/", "/.")):
            raise make_os_error(errno.EISDIR)
        # An agent may also have joined "~/notes.txt" to its working directory itself.
        if path.partition("/")[0] == "~" or (
            "~" in resolved.missing_parents and path.startswith(self._tilde_prefixes)
        ):
            raise FsError(
                "parse_error",
                f"The ~ in {quote(path)} is not expanded: it would be a directory named ~ in the workspace",
                "Use the home directory's absolute path, or ./~ for a literal ~.",
            )

    def _check_write(self, resolved: ResolvedPath, caller: Caller, event: AuditEvent) -> None:
        path = resolved.path
        if resolved.info is not None and stat.S_ISLNK(resolved.info.st_mode):
            raise self._make_symlink_error(path)
        if any(name.lower() in TEMPORARY_NAMES for name in (*resolved.missing_parents, resolved.name)):
            raise FsError(
                "permission_denied", f"{quote(path)} is reserved for acp-server", "Use another name."
            )
        if not event.allowed_by and not any(root.contains_path(path) for root in self._writable):
            event.allowed_by = caller.permit(path, True) if caller.permit else None
            if not event.allowed_by:
                raise FsError(
                    "permission_denied",
                    f"{quote(path)} is only open for reading",
                    "Leave it alone, or ask the user to allow it with --allow-write.",
                    option=_suggest_option("--allow-write", path),
                )

    def _make_symlink_error(self, path: str) -> FsError:
        cause = f"{quote(path)} is a link, and writes do not follow links"
        try:
            with self.resolver.resolve(path) as target:
                self.rules.check_access(target, writes=False)
                return FsError("symlink_escape", cause, f"Write to {quote(target.path)} instead.")
        except FsError:
            return FsError("symlink_escape", cause)

    def _make_outside_error(
        self, path: str, writes: bool, outside_error: OutsideError, hint: str | None
    ) -> FsError:
        if writes:
            with contextlib.suppress(FsError), self.resolver.resolve(path):
                return self._make_symlink_error(path)  # `path` is an outside symlink to an inside target
        option = "--allow-write" if writes else "--allow-read"
        hint = hint or f"Use a path inside the workspace, or ask the user to allow this one with {option}."
        absolute = os.path.join(self._roots[0].path, path)
        return FsError(
            outside_error.kind, outside_error.cause, hint, option=_suggest_option(option, absolute)
        )

    def _resolve_outside(
        self, path: str, writes: bool, permit: PermitCallback, event: AuditEvent, steps: list[PathStep] | None
    ) -> ResolvedPath | None:
        outside_steps: list[PathStep] | None = None if steps is None else []
        try:
            resolved = self._unconfined_resolver.resolve(path, follow=not writes, steps=outside_steps)
        except FsError:
            return None
        event.allowed_by = permit(resolved.path, writes)
        if not event.allowed_by:
            resolved.close()
            return None
        if steps is not None and outside_steps:
            steps += outside_steps
        return resolved

    @functools.cached_property
    def _unconfined_resolver(self) -> Resolver:
        return Resolver([Root("/")], self.rules.check_traversal)


def _suggest_option(option: str, path: str) -> str | None:
    """Return `option` with the narrowest existing root that allows `path`, but never all of $HOME."""
    with contextlib.suppress(OSError):  # a symlink in the path was replaced concurrently
        root = os.path.realpath(path)
        while option == "--allow-write" and not os.path.exists(root):
            root = os.path.dirname(root)
        if os.path.exists(root) and not contains_home(root):
            return f"{option} {quote_shell_word(root)}"
    return None


class AuditedOperation:
    """One operation, from authorization to its single audit event.

    `with AuditedOperation(...) as resolved` does both, and converts any exception to an `FsError`.
    """

    __slots__ = ("_access", "_path", "_start_time", "_trace", "caller", "event", "resolved")

    def __init__(self, access: AccessController, intent: Intent, path: str, caller: Caller) -> None:
        self._access = access
        self._path = path
        self._start_time = time.perf_counter()
        self._trace = PathTrace() if access.audit.observer else None
        self.caller = caller
        self.event = AuditEvent(time.time(), caller.route, caller.session, intent, path)

    def __enter__(self) -> ResolvedPath:
        trace = self._trace
        try:
            self.resolved = self._access.authorize(
                self._path, self.caller, self.event, trace.steps if trace else None
            )
        except Exception as error:
            if trace:
                self._access.remove_hidden_steps(trace, is_authorized=False)
            raise self.fail(error)  # noqa: B904 (it may be the same error)
        if trace:
            self._access.remove_hidden_steps(trace, is_authorized=True)
            if self.event.intent in ("read", "write", "edit"):
                trace.read_content(self.resolved)
        return self.resolved

    def __exit__(self, _: object, error: BaseException | None, __: TracebackType | None) -> None:
        self.resolved.close()
        if isinstance(error, Exception):
            raise self.fail(error)
        if error is None and not self.event.delegated:
            self.succeed()

    def succeed(self) -> None:
        self._record_event()
        if self.event.intent not in ("write", "edit"):
            # A read result can be withheld if its event could not be logged. A write is already on disk.
            self._access.audit.require_writable()

    def fail(self, error: Exception) -> FsError:
        failure = as_fs_error(error, self._path)
        self.event.error_kind, self.event.message = failure.kind, failure.message
        self.event.bytes = self.event.sha256 = None
        self._record_event()
        return failure

    def _record_event(self) -> None:
        event, audit = self.event, self._access.audit
        event.duration = time.perf_counter() - self._start_time
        audit.record(event)
        if self._trace and audit.observer:
            has_written = event.intent in ("write", "edit") and not event.error_kind and not event.delegated
            after = (
                self._access.trace_path(event.path, is_permitted=bool(event.allowed_by))
                if has_written
                else None
            )
            audit.observer(Observation(event, self._path, self._trace, after))
