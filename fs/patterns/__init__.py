"""Gitignore and glob pattern matching, without I/O.

Both syntaxes are translated to regular expressions, and share the bracket parser in `brackets`. `gitignore`
matches whole paths against one RE2 set. `globs` matches one path component at a time.
"""
