"""The agent's shadow copy of a hooks directory inside a work tree.

A read-only directory would abort `git switch` midway, and fail `npm install` under husky, so the agent gets a
writable copy. A file is written back only if that version existed before the agent started.
"""

import os
from collections.abc import Callable

from acp_server.fs.git.repository import Repository
from acp_server.sandbox.git import disk
from acp_server.sandbox.git.trusted_baseline import TrustedBaseline
from acp_server.session.notifier import format_code

_ContentAndMode = tuple[bytes, int] | None


class ShadowHooks:
    def __init__(
        self, real_path: str, shadow_path: str, repository: Repository, baseline: TrustedBaseline
    ) -> None:
        self.real_path, self.shadow_path = real_path, shadow_path
        self._repository, self._baseline = repository, baseline
        self._base_contents: dict[str, _ContentAndMode] = {}  # by name, when both sides last matched
        os.makedirs(shadow_path)
        self.synchronise()

    def synchronise(self) -> None:
        for name in sorted(self._list_names() | self._base_contents.keys()):
            real_content = disk.read_content_and_mode(self.real_path + name)
            shadow_content = disk.read_content_and_mode(self.shadow_path + name)
            base_content = self._base_contents.get(name)
            if real_content != shadow_content and shadow_content == base_content:
                _write_or_remove(self.shadow_path + name, real_content)
            elif real_content != shadow_content:
                if real_content != base_content or not self._can_write_back(
                    self.real_path + name, real_content, shadow_content
                ):
                    continue
                _write_or_remove(self.real_path + name, real_content := shadow_content)
            self._base_contents[name] = real_content

    def save_unmerged_changes(self, output_directory: str, notify: Callable[[str], None]) -> None:
        """Save the changed hooks in `output_directory`, since the shadow copy is deleted at exit."""
        names = []
        for name in sorted(self._list_names()):
            if (
                shadow_content := disk.read_content_and_mode(self.shadow_path + name)
            ) != disk.read_content_and_mode(self.real_path + name):
                names.append(name[1:])
                if shadow_content:
                    disk.replace_file(output_directory + name, *shadow_content)
        if names:
            notify(
                f"The agent changed {format_code(' '.join(names))} among the git hooks in "
                f"{format_code(self.real_path)}. "
                f"Your files are unchanged, and its versions are in {format_code(output_directory)}. "
                "If it committed them, read them before you check them out."
            )

    def _can_write_back(
        self, path: str, real_content: _ContentAndMode, shadow_content: _ContentAndMode
    ) -> bool:
        if shadow_content:
            return self._baseline.has_file(path, shadow_content, self._repository)
        # A deletion is written back only if git can restore the file.
        return real_content is not None and self._baseline.is_committed(path, real_content, self._repository)

    def _list_names(self) -> set[str]:
        return {
            path[len(directory) :]
            for directory in (self.real_path, self.shadow_path)
            for path in disk.walk_files(directory)
        }


def _write_or_remove(path: str, content: _ContentAndMode) -> None:
    if content:
        disk.replace_file(path, *content)
    else:
        disk.remove_file(path)
