"""Directory listing, globbing and content search.

`Discovery` is the entry point. `GlobWalker` walks depth-first in sorted order, so its results can be
paginated. `PathFinder` walks breadth-first and supplies the files for `LineSearch`. All of them read
directories in batches through descriptors, omit hidden paths, and apply `IgnoreRules`.
"""
