"""limits.json: the gates that were last given for an output directory."""

import json
from pathlib import Path

from pplmeter.options import Gates
from pplmeter.results import Comparison, ResultRow
from pplmeter.storage.atomic_write import write_atomically
from pplmeter.storage.row_details import skip_if_corrupt

LIMITS_NAME = "limits.json"


def write_limits(root: Path, gates: Gates) -> None:
    write_atomically(root / LIMITS_NAME, json.dumps(gates.limits).encode())


def read_limits(root: Path, rows: list[ResultRow]) -> Gates:
    """Return the gates stored in `root`, or else the last that judged one of `rows`."""
    if (path := root / LIMITS_NAME).exists():
        with skip_if_corrupt(path):
            return Gates(**json.loads(path.read_bytes()))
    judged = [row for row in rows if isinstance(row, Comparison) and row.gates]
    return Gates(**{gate.gate: gate.limit for row in judged[-1:] for gate in row.gates})
