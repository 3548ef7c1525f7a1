"""The destinations that one agent may reach without approval, and the source of each grant."""

import logging
from collections.abc import Collection, Iterable
from typing import NamedTuple

from acp_server.hosts import Destination, HostPattern
from acp_server.sandbox.network.allowlist_store import AllowlistEntry, AllowlistStore, AllowlistStoreError

_INITIAL_SESSION = object()  # placeholder session for the agent's initial workspace roots

log = logging.getLogger("acp_server")


class Grant(NamedTuple):
    pattern: HostPattern
    source: str  # for the audit log
    allows_private: bool = True
    session: object = None  # the session that the grant is limited to, or None for all sessions

    @property
    def allows_any_address(self) -> bool:
        """Whether the host may resolve to a private address.

        Never true for a wildcard, since a domain's owner can point any subdomain at one.
        """
        return self.allows_private and self.pattern.is_exact


class Allowlist:
    """A connection does not identify its session, so the grants of all `active_sessions` apply to it."""

    def __init__(self, static_grants: Iterable[Grant], roots: Iterable[str]) -> None:
        """`roots` are the agent's initial workspace roots."""
        self.store = AllowlistStore()
        self.grants: list[Grant] = []  # of all sessions
        self.active_sessions: list[object] = []  # sessions with an open turn
        self._static_grants = list(static_grants)
        self._session_roots: dict[object, list[str]] = {_INITIAL_SESSION: list(roots)}
        self._session_grants: dict[object, list[Grant]] = {}
        self._entries: list[AllowlistEntry] = []
        self._stat_signature: object = None
        self._rebuild_grants()

    def find_grant(self, destination: Destination, is_private: bool = False) -> Grant | None:
        """Return the broadest grant for `destination`. Between turns, the grants of all sessions apply."""
        matching_grants = (
            grant for grant in self.get_grants(self.active_sessions) if grant.pattern.matches(destination)
        )
        broadest = max(matching_grants, key=lambda grant: grant.allows_any_address, default=None)
        return broadest if broadest and (broadest.allows_any_address or not is_private) else None

    def is_allowed_in_any_session(self, destination: Destination) -> bool:
        return any(grant.pattern.matches(destination) for grant in self.grants)

    def get_grants(self, sessions: Collection[object]) -> list[Grant]:
        self.refresh()
        return [grant for grant in self.grants if not sessions or grant.session in (None, *sessions)]

    def refresh(self) -> None:
        """Reload the store if a process has modified it. `grants` is then a new list object."""
        if (stat_signature := self.store.get_stat_signature()) == self._stat_signature:
            return
        self._stat_signature = stat_signature
        try:
            self._entries = self.store.read_entries()
        except AllowlistStoreError as error:
            log.warning("%s Its entries are ignored until then.", error)
            self._entries = []
        self._rebuild_grants()

    def open_session(self, session: object, roots: Iterable[str]) -> None:
        self._session_roots[session], self._session_grants[session] = list(roots), []
        self._rebuild_grants()

    def close_session(self, session: object) -> None:
        del self._session_roots[session], self._session_grants[session]
        self._rebuild_grants()

    def allow_for_session(self, session: object, pattern: HostPattern, allows_private: bool) -> None:
        if session in self._session_grants:
            self._session_grants[session].append(
                Grant(pattern, "allowed for this session", allows_private, session)
            )
            self._rebuild_grants()

    def remove_session_grants(self, pattern: HostPattern) -> list[HostPattern]:
        """Remove the session grants that `pattern` includes, and return their patterns."""
        removed_patterns = []
        for session_grants in self._session_grants.values():
            removed_patterns += [grant.pattern for grant in session_grants if pattern.includes(grant.pattern)]
            session_grants[:] = [grant for grant in session_grants if grant.pattern not in removed_patterns]
        self._rebuild_grants()
        return removed_patterns

    def _rebuild_grants(self) -> None:
        persistent_grants = [
            Grant(entry.pattern, f"allowed in {entry.workspace}", entry.allows_private, session)
            for session, roots in self._session_roots.items()
            for entry in self._entries
            if any(map(entry.is_applicable_in, roots))
        ]
        self.grants = [
            *self._static_grants,
            *persistent_grants,
            *(grant for grants in self._session_grants.values() for grant in grants),
        ]
