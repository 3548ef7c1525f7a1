"""The targets of scripts/fuzz.

Each `build_NAME_check` returns a function that generates one input from an Atheris `FuzzedDataProvider`,
using `inputs`, and asserts the invariants in its docstring.
"""
