"""Run the self-check, and inspect its findings and output."""

import os
import subprocess
import sys

from helpers.paths import PROJECT_ROOT
from selfcheck.findings import is_passing
from selfcheck.messages import format_message


def run_selfcheck(*args, **environment):
    """Run the command with `args` and extra `environment`; stderr must be empty."""
    result = subprocess.run(
        [sys.executable, PROJECT_ROOT / "docs" / "selfcheck", *args],
        capture_output=True,
        env=os.environ | environment,
        encoding="utf-8",
    )
    assert result.stderr == ""
    return result


def get_failures(findings):
    """Map the subject of each failure in `findings` to its message keys."""
    return {f.subject: f.error.keys for f in findings if f.status == "fail"}


def get_warnings(findings):
    """Assert that `findings` pass, and map each warning's subject to its keys."""
    assert is_passing(findings)
    return {f.subject: f.error.keys for f in findings if f.status == "warning"}


def contains_message(output, key, **context):
    return all(line in output for line in format_message(key, **context))
