"""Generate loss_report.md and loss_report.json from the Korean report page.

The site's build, `make submit` and a `make report` without pip all use this module,
so it requires only Python 3.9 and its standard library.
"""

from __future__ import annotations

import io
import json
import runpy
import sys
from contextlib import redirect_stdout

import tangle

REPORT_PAGE = "docs/ko/06-report.md"


def serialize_reports(session: dict[str, object]) -> tangle.Files:
    """Return the text of both reports, from the page's variables in `session`."""
    text, values = session.get("REPORT_MD"), session.get("REPORT_JSON")
    if not isinstance(text, str) or not isinstance(values, dict):
        raise tangle.TangleError(
            f"{REPORT_PAGE}:1: expected REPORT_MD (str) and REPORT_JSON (dict)"
        )
    return {
        "loss_report.md": text.strip("\n") + "\n",
        "loss_report.json": json.dumps(values, indent=2, ensure_ascii=False) + "\n",
    }


def run_report_page(namespace: dict[str, object]) -> tangle.Files:
    """Execute the page until it defines the reports, and return their text by path.

    `namespace` holds the globals of the loss.py to report on.
    """
    session = dict(namespace)
    for block in tangle.iter_blocks(REPORT_PAGE, tangle.read_text(REPORT_PAGE)):
        if "exec" in block.attributes and "REPORT_MD" not in session:
            code = "\n" * block.line_number + "\n".join(block.lines)
            with redirect_stdout(io.StringIO()):
                exec(compile(code, REPORT_PAGE, "exec", dont_inherit=True), session)
    return serialize_reports(session)


if __name__ == "__main__":
    try:
        files = run_report_page(runpy.run_path(str(tangle.ROOT / "loss.py")))
        for path, text in files.items():
            tangle.write_atomically(path, text)
    except (tangle.TangleError, OSError) as error:
        sys.exit(str(error))
    print(f"Wrote {' and '.join(files)}.")
