"""Check for the optional packages that a checkpoint format needs."""

from importlib.util import find_spec

from pplmeter.errors import PplmeterError

MODULE_NAMES = {"optimum-quanto": "optimum.quanto", "optimum": "optimum.gptq"}


def check_packages_installed(name: str, *packages: str) -> None:
    """Raise with an install command if the model `name` lacks any of `packages`."""
    if missing := [package for package in packages if not is_installed(package)]:
        raise PplmeterError(
            f"{name} needs {' and '.join(missing)}: pip install {' '.join(missing)}"
        )


def is_installed(package: str) -> bool:
    """Return whether the distribution `package` is importable, without importing it."""
    try:
        return bool(find_spec(MODULE_NAMES.get(package, package.replace("-", "_"))))
    except ModuleNotFoundError:
        return False
