"""Grade a file: its import, the eight steps, its reports and the optional checks."""

from __future__ import annotations

import ast
from collections.abc import Callable
from pathlib import Path
from random import Random
from typing import Any

from . import cases, decimal_reference, lab_dataset, reports, source
from .contract import SIGNATURES, STEP_BY_NAME
from .error_patterns import detect_error_patterns
from .findings import CheckError, Finding, Status, is_passing
from .optional_checks import OPTIONAL_CHECKS
from .python39_compatibility import check_compatibility, check_dataclasses
from .worker_client import DEFAULT_TIMEOUT, WorkerClient, open_worker

# An error whose key has any other prefix gets the status "fail".
STATUS_BY_KEY_PREFIX: dict[str, Status] = {
    "not_implemented": "todo",
    "blocked": "blocked",
    "duplicate_error": "blocked",
    "warning": "warning",
}


def _run_check(subject: str, check: Callable[..., None], *args: Any) -> Finding:
    """Call `check` with `args`, and return its outcome as the finding for `subject`."""
    try:
        check(*args)
    except CheckError as error:
        prefix = error.keys[0].partition(".")[0]
        return Finding(subject, STATUS_BY_KEY_PREFIX.get(prefix, "fail"), error)
    return Finding(subject, "pass")


class StepGrader:
    """Grade each of the lab's names in isolation from errors in earlier ones.

    A name that fails is patched with its reference definition, so a caller that only
    propagates the error is reported as blocked instead of failed.

    Attributes:
        root_causes: Each name that did not pass -> the name that must be fixed first.
        signature_mismatches: The functions whose signature violates the contract.
        first_reported_at: Each pattern or warning key -> the name that first had it.
    """

    def __init__(self, client: WorkerClient, tree: ast.Module, rng: Random) -> None:
        self.client = client
        self.functions = source.get_functions(tree)
        self.rng = rng
        self.root_causes: dict[str, str] = {}
        self.signature_mismatches: set[str] = set()
        self.first_reported_at: dict[str, str] = {}

    def grade_name(self, name: str) -> Finding:
        """Check `name`. Call this once for each name, in the contract's order."""
        called_patches = self.client.called_patches
        called_patches.clear()
        finding = _run_check(name, self._check_name, name)
        # A caller written for a mismatched signature cannot be graded with the patch.
        calls_mismatch = called_patches & self.signature_mismatches
        if calls_mismatch or (called_patches and is_passing([finding])):
            cause = self.root_causes[min(called_patches, key=list(STEP_BY_NAME).index)]
            finding = Finding(name, "blocked", CheckError("blocked", name=cause))
        if finding.error and finding.status != "warning":
            is_blocked = finding.status == "blocked"
            self.root_causes[name] = (
                str(finding.error.context["name"]) if is_blocked else name
            )
            if hasattr(decimal_reference, name):
                self.client.patch_with_reference(name)
        return finding

    def _check_name(self, name: str) -> None:
        function = self.functions.get(name)
        value = self.client.get_value(name)
        if value in (..., None) or (function and source.is_stub(function)):
            raise CheckError("not_implemented")
        if name in SIGNATURES:
            self._check_signature(name)
        prerequisite = lab_dataset.PREREQUISITES.get(name)
        if prerequisite in self.root_causes:
            raise CheckError("blocked", name=self.root_causes[prerequisite])
        if name == "dataset":
            lab_dataset.check_dataset(self.client)
        elif name in SIGNATURES:
            self._check_results(name)
        else:
            lab_dataset.check_constant(self.client, name)
        uses_length = not function or "length" in source.collect_names(function)
        if name == "uniform_perplexity" and not uses_length:
            raise CheckError("hard_coded_result")
        if name in cases.UNSPECIFIED_CASES:
            self._check_unspecified_cases(name)
        if name == "cross_entropy":
            cases.check_against_reference(self.client, name, cases.EMPTY_TARGET_CASES)

    def _check_signature(self, name: str) -> None:
        expected = name + SIGNATURES[name]
        try:
            actual = name + self.client.send_request("get_signature", name)
        except CheckError:
            actual = f"{name} = ..."
        if actual != expected:
            self.signature_mismatches.add(name)
            raise CheckError("signature_mismatch", signature=expected, code=actual)

    def _check_results(self, name: str) -> None:
        """Compare `name` with the reference, and classify an error by its pattern."""
        pad_id = 0 if "PAD_ID" in self.root_causes else self.client.get_value("PAD_ID")
        random_cases = cases.make_random_cases(name, self.rng, pad_id)
        all_cases = random_cases + cases.make_edge_cases(name)
        try:
            cases.check_against_reference(self.client, name, all_cases)
        except CheckError as error:
            if error.keys not in (("mismatch",), ("run.exception",)):
                raise
            keys = detect_error_patterns(self.client, name, random_cases)
            new_keys = [key for key in keys if key not in self.first_reported_at]
            if keys and not new_keys:
                first_name = self.first_reported_at[keys[0]]
                raise CheckError("duplicate_error", name=first_name) from None
            self.first_reported_at.update(dict.fromkeys(new_keys, name))
            raise CheckError(*(new_keys or error.keys), **error.context) from None

    def _check_unspecified_cases(self, name: str) -> None:
        """Warn if `name` raises on an unspecified input; fail on a wrong result."""
        warning_key, inputs = cases.UNSPECIFIED_CASES[name]
        try:
            cases.check_against_reference(self.client, name, inputs)
        except CheckError as error:
            # naive_log_softmax is unstable by design, so its mismatch is a warning too.
            is_unstable = name == "naive_log_softmax" and error.keys == ("mismatch",)
            if error.keys != ("run.exception",) and not is_unstable:
                raise
            if self.first_reported_at.setdefault(warning_key, name) == name:
                raise CheckError(warning_key, **error.context) from None


def _grade_import(client: WorkerClient, code: str, tree: ast.Module) -> Finding:
    """Import the file, whose source is `code`; raise CheckError if the import fails."""
    try:
        output = client.start()
    except CheckError as error:
        if (
            "PermissionError" in str(error.context.get("error"))
            and client.written_files
        ):
            filename = client.written_files[-1]
            raise CheckError("file.writes_on_import", filename=filename) from None
        check_dataclasses(tree)
        if error.keys == ("not_implemented",):
            line_number = error.context["line_number"]
            raise CheckError("file.calls_stub", line_number=line_number) from None
        raise
    if client.written_files:
        write_error = CheckError(
            "file.writes_on_import", filename=client.written_files[0]
        )
        return Finding("file", "fail", write_error)
    if output:
        return Finding(
            "file", "fail", CheckError("file.prints_on_import", actual=output)
        )
    return _run_check("file", check_compatibility, code, tree)


def _grade_reports(
    client: WorkerClient, directory: Path, has_valid_dataset: bool
) -> list[Finding]:
    """Check the reports in `directory`. Return no findings if neither exists."""
    if not any((directory / filename).exists() for filename in reports.REPORT_CHECKS):
        return []
    if not has_valid_dataset:
        error = CheckError("blocked", name="dataset")
        return [
            Finding(filename, "blocked", error) for filename in reports.REPORT_CHECKS
        ]
    expected = reports.compute_report_values(lab_dataset.load_dataset(client))
    return [
        _run_check(filename, check, directory / filename, expected)
        if (directory / filename).exists()
        else Finding(filename, "todo")
        for filename, check in reports.REPORT_CHECKS.items()
    ]


def _grade_optional_checks(client: WorkerClient, rng: Random) -> list[Finding]:
    findings = (
        _run_check(key, check, client, rng) for key, check in OPTIONAL_CHECKS.items()
    )
    return [f._replace(status="optional") if f.error else f for f in findings]


def grade_file(
    path: Path, rng: Random, timeout: float = DEFAULT_TIMEOUT
) -> list[Finding]:
    """Return all findings for the file at `path`.

    `rng` generates the test inputs, and `timeout` limits each call, in seconds.
    """
    findings: list[Finding] = []
    try:
        code = source.read_source(path)
        tree = source.parse_source(code)
        with open_worker(path, timeout) as client:
            findings.append(_grade_import(client, code, tree))
            grader = StepGrader(client, tree, rng)
            findings.extend(map(grader.grade_name, STEP_BY_NAME))
            if reports.owns_reports(path):
                has_valid_dataset = "dataset" not in grader.root_causes
                findings += _grade_reports(client, path.parent, has_valid_dataset)
            if not grader.root_causes:
                findings += _grade_optional_checks(client, rng)
    except CheckError as error:
        findings.append(Finding("file", "fail", error))
    return findings
