"""The self-check rejects exactly the code that a grader's Python 3.9 cannot run."""

import ast
import subprocess

import pytest

from selfcheck.findings import CheckError
from selfcheck.python39_compatibility import check_compatibility

PREAMBLE = "import math, statistics\nrows = [[1.0, 2.0]]\nnames = {'a': 1}\n"
INCOMPATIBLE_CODE = [
    "lazy import json",
    "lazy from math import exp",
    "flat = [*row for row in rows]",
    "flat = sum(*row for row in rows)",
    "merged = {**mapping for mapping in [names]}",
    "text = t'{rows}'",
    "text = f'{names['a']}'",
    "text = f'{f'{rows}'}'",
    "text = f'{\"\\n\".join(names)}'",
    "text = f'{1 +\n2}'",
    "try: pass\nexcept KeyError, TypeError: pass",
    "match rows:\n    case _: pass",
    "def f[T](x: T): pass",
    "type Row = list[float]",
    "def f(x: List[float]): pass",
    "def f() -> Row: pass\nRow = list",
    "class A:\n    def f(self) -> A: pass",
    "size: int | None = None",
    "table = frozendict(a=1)",
    "list(map(max, rows, rows, strict=True))",
    "statistics.fmean([1.0], [2.0])",
    "statistics.fmean([1.0], weights=[2.0])",
    "math.fmax(1, 2)",
    "from math import sumprod",
]
COMPATIBLE_CODE = [
    "flat = [(*row, 0) for row in rows] + [*rows]",
    'text = f\'{names["a"]:>{4}}\\n\' "more"',
    "text = f'''{names['a'] +\n2}'''",
    "from typing import List\ndef f(x: List[float]) -> 'Later': pass",
    "from typing import *\ndef f(x: List[float]): pass",
    "def f(x):\n    y: Unknown | None = x\nf(1)",
    "sentinel = object()\nprint(sentinel)",
    "def f(sentinel): return sentinel",
    "statistics.fmean([1.0])",
]


def is_accepted(code):
    try:
        check_compatibility(code, ast.parse(code))
    except CheckError as error:
        assert error.context["line_number"] > PREAMBLE.count("\n")
        return False
    return True


@pytest.mark.parametrize("code", INCOMPATIBLE_CODE + COMPATIBLE_CODE)
def test_verdict_matches_python39(code, old_python):
    exec(compile(PREAMBLE + code, "loss.py", "exec"), {})
    assert is_accepted(PREAMBLE + code) == (code in COMPATIBLE_CODE)
    if old_python:
        result = subprocess.run(
            [old_python, "-c", PREAMBLE + code], capture_output=True
        )
        assert (result.returncode == 0) == (code in COMPATIBLE_CODE)


def test_postponed_annotations_are_not_checked():
    code = "def f(x: Later | None): pass"
    assert is_accepted(f"from __future__ import annotations\n{PREAMBLE}{code}")
