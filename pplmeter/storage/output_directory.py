"""The output directory, in format 2: one reference, one text, any number of candidates.

run.json        the format, the conditions, and the reference's identity
results.jsonl   a row for each model and stride; then those of failed candidates
tokens-K.npz    row K's per-token arrays
passages-K.json row K's worst passages
limits.json     the latest gates, by which `report` judges every row
work/           each model's metrics by window, from which a run resumes
states/         the reference's hidden states; may be deleted at any time
texts/          a directory like this one for each text, when several share `out`
"""

from collections.abc import Iterator, Set
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

lazy import filelock

from pplmeter.data.tokenization.corpus import TokenizedCorpus
from pplmeter.errors import PplmeterError, format_option, wrap_errors
from pplmeter.results import ResultRow
from pplmeter.storage.limits import LIMITS_NAME
from pplmeter.storage.manifest import (
    FORMAT_VERSION,
    CorruptManifestError,
    Manifest,
    RunIdentity,
    read_manifest,
    write_manifest,
)
from pplmeter.storage.migration import add_fingerprints
from pplmeter.storage.result_rows import read_rows, write_rows
from pplmeter.storage.row_details import attach_details


class OutputDirectory:
    """The directory at `path`, which holds the run on one corpus."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.hidden_states_path = path / "states"

    @staticmethod
    def locate(
        root: Path, corpus: TokenizedCorpus, has_several_corpora: bool
    ) -> OutputDirectory:
        """Return `root`, or the subdirectory for `corpus` if several share `root`."""
        manifest = read_manifest(root)
        names = {path.name for path in root.iterdir()} if root.exists() else set()
        if manifest is None and names - {
            ".lock",
            ".run.json.partial",
            "texts",
            LIMITS_NAME,
        }:
            raise PplmeterError(
                f"{root} holds other files; give {format_option('out')} a new directory"
            )
        is_root = manifest and manifest.reference.tokens_sha256 == corpus.hash_tokens()
        if is_root or not (has_several_corpora or "texts" in names):
            return OutputDirectory(root)
        return OutputDirectory(root / "texts" / corpus.sha256[:12])

    def get_metrics_path(self, identity: RunIdentity, is_reference: bool) -> Path:
        name = "reference" if is_reference else identity.fingerprint
        return self.path / "work" / name

    @contextmanager
    def acquire_lock(
        self, manifest: Manifest, ignored_keys: Set[str]
    ) -> Iterator[None]:
        """Lock out other runs, and create or migrate the directory for `manifest`.

        Raises PplmeterError if it is locked, or if the stored manifest differs in a
        key that is not one of `ignored_keys`.
        """
        with ExitStack() as stack:
            with wrap_errors(f"cannot use {self.path}"):
                self.path.mkdir(parents=True, exist_ok=True)
                lock = filelock.FileLock(self.path / ".lock", timeout=0)
                try:
                    stack.enter_context(lock)
                except filelock.Timeout:
                    message = f"another run is writing to {self.path}"
                    raise PplmeterError(message) from None
                stored = read_manifest(self.path)
            if stored is None:
                write_manifest(self.path, manifest)
            elif keys := [
                key
                for key in stored.find_differences(manifest)
                if key not in ignored_keys
            ]:
                raise self.make_mismatch_error(keys)
            elif stored.format_version != FORMAT_VERSION:
                write_rows(self.path, add_fingerprints(stored, read_rows(self.path)))
                write_manifest(self.path, stored)
            yield

    def make_mismatch_error(self, differences: list[str]) -> PplmeterError:
        return PplmeterError(
            f"{self.path} holds a different run (other {', '.join(differences)}); "
            "`pplmeter report` prints it, and this one needs a new directory"
        )


def load_results(root: Path) -> list[ResultRow]:
    """Return the rows of the output directory `root`, in any format, for all texts."""
    if not root.is_dir():
        raise PplmeterError(f"there is no directory {root}")
    rows = []
    for directory in root, *sorted(root.glob("texts/*/")):
        with suppress(CorruptManifestError):
            read_manifest(directory)  # raises for a newer format
        rows += attach_details(directory, read_rows(directory))
    if not rows:
        raise PplmeterError(f"{root} holds no finished result of pplmeter")
    return rows
