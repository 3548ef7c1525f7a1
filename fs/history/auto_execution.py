"""Recognizes files that other programs execute automatically, outside any sandbox, so changes need review."""

import re
from collections.abc import Collection

_PATTERNS_BY_KIND = {
    "a git hook": r"\.git/(?:.+/)?hooks/[^/]+(?<!\.sample)|\.(?:husky|githooks)/.+"
    r"|\.pre-commit-config\.ya?ml|\.?lefthook(?:-local)?\.ya?ml",
    "git's config": r"\.git|\.git/(?:.+/)?(?:config|config\.worktree|commondir)|\.gitconfig|\.gitmodules",
    "your shell's setup": r"\.envrc|\.?mise(?:\.local)?\.toml|\.(?:bashrc|bash_profile|zshrc|zshenv|profile)",
    "an editor's tasks or settings": r"\.(?:vscode|zed)/(?:tasks|settings|launch|debug|mcp)\.json"
    r"|[^/]+\.code-workspace|\.idea/(?:workspace\.xml|runconfigurations/.+)|\.run/.+\.xml|\.devcontainer(?:/.+|\.json)"
    r"|\.(?:exrc|nvimrc|nvim\.lua|lazy\.lua|dir-locals(?:-2)?\.el)|\.helix/.+\.toml",
    "an agent's settings": r"\.(?:claude|gemini|qwen|codex|cursor|opencode|vibe|kimi|copilot|agents)/.+"
    r"|\.mcp\.json|opencode\.jsonc?|\.github/hooks/.+",
    "a CI job": r"\.github/(?:workflows|actions)/.+|\.gitlab-ci\.yml|\.circleci/config\.yml",
    "a package manager's settings": r"\.cargo/config(?:\.toml)?|\.npmrc|\.yarnrc(?:\.yml)?|\.pnpmfile\.cjs",
}
_COMBINED_PATTERN = re.compile(
    "/(?:" + "|".join(f"({pattern})" for pattern in _PATTERNS_BY_KIND.values()) + r")\Z", re.I | re.S
)


def classify_auto_executed(
    path: str, root: str, is_git: bool, hook_directories: Collection[str]
) -> str | None:
    """Return the kind of auto-executed file at `path`, or None. `is_git` means `root` is a git directory."""
    directory, _, name = path.rpartition("/")
    # It may be the project root, and no hook name contains a dot.
    if directory in hook_directories and "." not in name:
        return "a git hook"
    match = _COMBINED_PATTERN.search("/.git" * is_git + path[len(root) :])
    return list(_PATTERNS_BY_KIND)[match.lastindex - 1] if match and match.lastindex else None
