"""`--record`: writes a live session as a transcript.

`Snapshotter` taps the message channels and observes file operations. It adds the file state that each request
depends on (`files.py`, `requests.py`), masks credentials (`secrets.py`), and replaces machine-specific paths
and nondeterministic values (`placeholders.py`, `unstable.py`).
"""
