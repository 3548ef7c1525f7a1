"""Connects the history to a session.

`plugin` takes a snapshot before and after each turn, over the roots that `coverage` selects. `commands`
implements the slash commands. `report` turns results into rows, which `chat` renders as Markdown. The CLI
shares `report` and `arguments`.
"""
