"""Path rules, which protect paths from writes or hide them entirely.

`path_rules.py` is the entry point. It evaluates acp-server's internal files first, then the user's patterns
(`rule_list.py`), then the presets for secrets (`presets.py`) and for git. `committed.py` exempts files that
git already stores, and `unlisted_names.py` detects aliases that would bypass a rule.
"""
