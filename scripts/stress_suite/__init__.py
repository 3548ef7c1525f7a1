"""The scenarios of scripts/stress.

A scenario takes a `RunContext`, starts servers through `clients`, injects a fault and checks an invariant
with `expect`. It returns a one-line summary.
"""
