"""What each package may import. A `lazy` import counts like any other."""

import ast
import subprocess
import sys
from functools import cache
from graphlib import CycleError, TopologicalSorter

import pytest

from helpers.paths import PROJECT_ROOT

SHARED = {"core", "compat", "errors", "hashing", "hub", "options", "results"}
ALLOWED_IMPORTS = {
    "core": set(),
    "compat": set(),
    "data": SHARED,
    "models": SHARED,
    "report": SHARED | {"metrics"},
    "backends": SHARED | {"data", "models"},
    "metrics": SHARED | {"data", "models", "backends"},
    "storage": SHARED | {"data", "models", "backends", "metrics"},
    "evaluation": SHARED | {"data", "models", "backends", "metrics", "storage"},
}
MODULE_PATHS = {
    ".".join(path.relative_to(PROJECT_ROOT).with_suffix("").parts).removesuffix(
        ".__init__"
    ): path
    for path in sorted((PROJECT_ROOT / "pplmeter").rglob("*.py"))
}


def list_imported_names(path):
    """Return the dotted name of everything that the file `path` imports."""
    names = []
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names += [prefix + alias.name for alias in node.names]
    return names


@cache
def build_import_graph():
    """Return the modules of pplmeter that each one imports."""
    return {
        module: {
            name if name in MODULE_PATHS else name.rpartition(".")[0]
            for name in list_imported_names(path)
            if name.partition(".")[0] == "pplmeter"
        }
        for module, path in MODULE_PATHS.items()
    }


def find_imports_of(package):
    """Return the modules that `package` imports from outside itself."""
    prefix = f"pplmeter.{package}."
    imports = [
        *names
        for module, names in build_import_graph().items()
        if f"{module}.".startswith(prefix)
    ]
    return {name for name in imports if not f"{name}.".startswith(prefix)}


@pytest.mark.parametrize("package", ALLOWED_IMPORTS)
def test_imports_go_one_way(package):
    imported = {name.split(".")[1] for name in find_imports_of(package)}
    assert imported <= ALLOWED_IMPORTS[package]


def test_there_is_no_import_cycle():
    try:
        order = list(TopologicalSorter(build_import_graph()).static_order())
    except CycleError as error:
        pytest.fail(" <- ".join(error.args[1]))
    assert set(order) == set(MODULE_PATHS)


def test_only_the_registry_imports_a_backend():
    directories = (PROJECT_ROOT / "pplmeter/backends").glob("*/__init__.py")
    for prefix in [f"pplmeter.backends.{path.parent.name}" for path in directories]:
        importers = {
            module
            for module, names in build_import_graph().items()
            if not module.startswith(prefix)
            and any(name.startswith(prefix) for name in names)
        }
        assert importers == {"pplmeter.backends.registry"}


def test_the_package_does_not_import_the_labs_file():
    names = [*list_imported_names(path) for path in MODULE_PATHS.values()]
    assert "loss" not in {name.partition(".")[0] for name in names}


def test_no_test_module_imports_another():
    paths = (PROJECT_ROOT / "tests").rglob("*.py")
    names = [*list_imported_names(path) for path in paths]
    assert [name for name in names if "test_" in name and "conftest" not in name] == []


def test_only_core_is_tangled():
    tangled = {
        module
        for module, path in MODULE_PATHS.items()
        if b"is tangled from" in path.read_bytes()[:99]
    }
    assert tangled == {
        name for name in MODULE_PATHS if name.startswith("pplmeter.core")
    }


def test_only_models_backends_and_tiles_import_torch():
    exempt = "models", "backends", "compat", "core.tiles"
    prefixes = tuple(f"pplmeter.{name}" for name in exempt)
    names = [name for name in MODULE_PATHS if not name.startswith(prefixes)]
    code = f"import sys, {', '.join(names)}; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], cwd=PROJECT_ROOT, check=True)
