"""Parsers for git's on-disk formats.

Git is never run: it may not be installed, and a repository's config can make it execute programs. An agent
may have written any of the files, so reads are size-limited (`files.py`). `repository.py` locates a
repository and its config, `control_paths.py` finds the paths that determine what git executes, and
`versions.py` caches results until their input files change. The other modules each cover one format.
"""
