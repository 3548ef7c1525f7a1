"""The Linux sandbox, which enforces the path rules on an agent and all of its child processes.

`lifecycle.py` is the entry point.

1. `layout.py` lists the base mounts, and `plan_builder.py` scans them for paths that match a rule.
2. `planner.py` combines both into a mount plan (`plan.py`): a mapping from sandbox path to mount.
3. `bubblewrap.py` creates the namespaces, and the helper process in `mounter.py` applies the plan.
4. `watcher.py` detects changes that need a new plan, and `authorship.py` identifies the agent's new files.

A *mask* is a mount that hides a path: the name is listed, but cannot be opened. A *placeholder* is an empty
file or directory created as a mount point. A *pin* is a mount that prevents a directory from being renamed.
This file imports nothing, because the mounter process must start quickly.
"""
