"""Temporary copies of the project, so that no test changes the checkout."""

import os
import shutil
import subprocess
import sys

from helpers.paths import PROJECT_ROOT

IGNORED_PATTERNS = (
    ".*",
    "__pycache__",
    "*.egg-info",
    "build",
    "dist",
    "mine",
    "site",
    "venv",
    "evaluator",
)


class Project:
    """A copy of the checkout under `directory`, less the glob patterns in `exclude`."""

    def __init__(self, directory, exclude=()):
        self.root = directory / "loss book"  # every test covers a space in the path
        self.home = directory / "home"
        ignore = shutil.ignore_patterns(*IGNORED_PATTERNS, *exclude)
        shutil.copytree(PROJECT_ROOT, self.root, ignore=ignore)

    def read(self, path):
        return (self.root / path).read_text(encoding="utf-8")

    def write(self, path, text):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).write_bytes(text.encode())

    def replace(self, path, old, new):
        assert old in self.read(path)
        self.write(path, self.read(path).replace(old, new))

    def write_chapter(self, name, text):
        """Write `text` as the chapter `name` of both editions."""
        for edition in ("ko", "ja"):
            self.write(f"docs/{edition}/{name}", text)

    def edit_chapter(self, name, old, new):
        """Replace `old` with `new` in the chapter `name` of both editions."""
        for edition in ("ko", "ja"):
            self.replace(f"docs/{edition}/{name}", old, new)

    def drop_nav(self):
        """Remove `nav` from mkdocs.yml, so that any set of chapters builds."""
        self.write("mkdocs.yml", self.read("mkdocs.yml").partition("\nnav:")[0])

    def take_snapshot(self):
        """Return the bytes of every file outside site/ and __pycache__/, by path."""
        return {
            file.relative_to(self.root).as_posix(): file.read_bytes()
            for file in self.root.rglob("*")
            if file.is_file()
            and not {"site", "__pycache__"} & set(file.relative_to(self.root).parts)
        }

    def get_environment(self, **variables):
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("MAKE")}
        defaults = {"HOME": str(self.home), "FROM": "", "LC_ALL": "C.UTF-8"}
        return inherited | defaults | variables

    def run(self, *command, expect_success=True, **variables):
        """Run `command` with the environment `variables`, and return its output.

        Asserts that the exit status is zero exactly if `expect_success`.
        """
        process = subprocess.run(
            command,
            cwd=self.root,
            env=self.get_environment(**variables),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            timeout=300,
        )
        assert (process.returncode == 0) == expect_success, process.stdout
        return process.stdout

    def make(self, *arguments, **options):
        """Run make with `arguments`, using this interpreter in place of .venv."""
        overrides = [f"{name}={sys.executable}" for name in ("PYTHON", "BOOK_PYTHON")]
        return self.run("make", "-o", ".venv/ready", *overrides, *arguments, **options)
