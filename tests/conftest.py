"""Fixtures shared by the whole suite: copies of the project, and browsers."""

import os
import shutil
import subprocess

import pytest

from helpers import browsers
from helpers.project import Project

# `make report` installs none of these, so no page may import them.
BLOCKED_MODULES = "accelerate datasets pyarrow safetensors scipy torch transformers"


@pytest.fixture
def blank_project(tmp_path):
    """The build tools only, with no chapters and no generated files."""
    generated = ("loss.py", "loss_report.*", "pplmeter")
    project = Project(
        tmp_path,
        exclude=("ko", "ja", "records", "tests", "benchmarks", "selfcheck", *generated),
    )
    project.drop_nav()
    return project


@pytest.fixture
def whole_project(tmp_path):
    """The full project, unbuilt. A build is slow: prefer `built_project`."""
    return Project(tmp_path)


@pytest.fixture(scope="session")
def built_project(tmp_path_factory):
    """The real book after `make report`. Tests must not modify it."""
    project = Project(tmp_path_factory.mktemp("built"))
    project.before = project.take_snapshot()
    project.write(
        project.home / "sitecustomize.py",
        f"import sys\nsys.modules.update(dict.fromkeys({BLOCKED_MODULES.split()}))",
    )
    project.make("report", PYTHONPATH=str(project.home))
    return project


@pytest.fixture(scope="session")
def old_python():
    """The path of Python 3.9, the grader's version, or None if it is missing."""
    executable = shutil.which("python3.9")
    process = executable and subprocess.run(
        [executable, "-c", "import sys; print(sys.executable)"],
        env=os.environ | {"PYENV_VERSION": "3.9"},  # overrides .python-version
        capture_output=True,
        text=True,
    )
    return process and process.stdout.strip() or None


@pytest.fixture(scope="module")
def browser():
    """Chromium, as a Playwright browser."""
    with browsers.launch_playwright_chromium() as chromium:
        yield chromium


@pytest.fixture(scope="module", params=browsers.DRIVER_FACTORIES)
def each_browser(request):
    """Chromium and then Firefox, as a Selenium driver."""
    with browsers.launch_webdriver(request.param) as driver:
        yield driver


@pytest.fixture
def browser_tab(each_browser):
    """A new BrowserTab in each browser. An uncaught JavaScript error fails the test."""
    with browsers.open_tab(each_browser) as tab:
        yield tab
