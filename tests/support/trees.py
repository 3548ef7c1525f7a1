"""Small file trees, and git as the oracle for what is ignored in them."""

import os
import subprocess


def create_files(root, *paths):
    """Create empty files, directories (`a/`) and symlinks (`a -> b`). A dict gives files their content."""
    for item in paths:
        for path, content in item.items() if isinstance(item, dict) else [(item, "")]:
            name, _, target = path.partition(" -> ")
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            if target:
                (root / name).symlink_to(target)
            elif name.endswith("/"):
                (root / name).mkdir(exist_ok=True)
            else:
                (root / name).write_bytes(os.fsencode(content))


def isolate_git(home, monkeypatch):
    """Keep the settings of whoever runs the tests out of them."""
    home.mkdir()
    monkeypatch.setenv("HOME", str(home))
    for name in [name for name in os.environ if name.startswith(("GIT_", "XDG_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    return home


def git(directory, *arguments):
    settings = ["-c", "user.name=A", "-c", "user.email=a@example.com", "-c", "protocol.file.allow=always"]
    process = subprocess.run(["git", "-C", directory, *settings, *arguments], check=True, capture_output=True)
    return os.fsdecode(process.stdout)


def list_git_files(directory):
    output = git(directory, "ls-files", "-z", "--cached", "--others", "--exclude-standard")
    return sorted(output.split("\0")[:-1])
