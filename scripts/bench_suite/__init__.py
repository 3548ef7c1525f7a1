"""The implementation of scripts/bench.

Each `group_*` module defines `CASES` and the `REQUIRED_PEERS` to install for them. A case has a sampler
for its subject and, optionally, one for a baseline. `measure` calls them alternately, passing the
`RunContext` that owns the run's processes and temporary files. `report` and `chart` format the results.
"""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[2] / "tests"))  # for the `support` package
