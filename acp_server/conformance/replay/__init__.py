"""Replays a transcript against a program, in a scratch directory.

`suite.py` loads the transcript and `player.py` executes its steps. `program.py` starts the program and
simulates its peers, `scratch.py` creates and compares files, and `containment.py` rejects input that would
escape the scratch directory.
"""
