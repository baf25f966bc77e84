"""Entry point of `python3 docs/selfcheck`."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.dont_write_bytecode = True
    project_root = Path(__file__).resolve().parents[2]
    # Replace this directory with those that contain tangle.py, bookbuild and selfcheck.
    sys.path[:1] = [str(project_root), str(project_root / "docs")]
    from selfcheck.cli import main

    sys.exit(main(sys.argv[1:]))
