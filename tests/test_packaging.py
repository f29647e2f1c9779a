"""pyproject.toml declares exactly what the code imports."""

import ast
import re
import shutil
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions

import pytest

from tests.docs.pages import REPOSITORY_ROOT

PROJECT = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text("utf-8"))["project"]
BASE_DEPENDENCIES, EXTRAS = PROJECT["dependencies"], PROJECT["optional-dependencies"]
NEVER_IMPORTED = {"click", "python-gdcm"}  # pyproject.toml says why they are there


def parse_package_names(requirements):
    return {re.match(r"[\w-]+", line)[0].lower().replace("_", "-") for line in requirements}


def find_imported_packages(*directories):
    modules = set()
    for path in (
        path for directory in directories for path in (REPOSITORY_ROOT / directory).rglob("*.py")
    ):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                modules |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                modules.add(node.module.partition(".")[0])
    distributions = packages_distributions()
    third_party_modules = modules - sys.stdlib_module_names - {"fedrt"}
    return parse_package_names(distributions[module][0] for module in third_party_modules)


def test_dependencies_match_imports():
    assert (
        find_imported_packages("fedrt")
        == parse_package_names(BASE_DEPENDENCIES + EXTRAS["client"]) - NEVER_IMPORTED
    )


def test_base_dependencies_cover_the_coordinator():
    assert find_imported_packages(
        "fedrt/server", "fedrt/strategies", "fedrt/shared"
    ) <= parse_package_names(BASE_DEPENDENCIES)


def test_every_dependency_is_pinned():
    pinned = re.findall(r"^\S+==", (REPOSITORY_ROOT / "constraints.txt").read_text("utf-8"), re.M)
    assert parse_package_names(
        BASE_DEPENDENCIES + EXTRAS["client"] + EXTRAS["dev"]
    ) <= parse_package_names(pinned)


def test_no_pin_is_a_prerelease():
    pins = (REPOSITORY_ROOT / "constraints.txt").read_text("utf-8").splitlines()[1:]
    assert [pin for pin in pins if not re.fullmatch(r"\S+==[\d.]+(post\d+)?", pin)] == []


def test_make_uses_the_oldest_supported_python():
    assert (
        PROJECT["requires-python"]
        == f">={(REPOSITORY_ROOT / '.python-version').read_text().strip()}"
    )


def write_python_stub(path, version):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\necho {version}\n")
    path.chmod(0o755)


def run_make_dry(directory):
    """`make --dry-run install` with stub interpreters only, after a completed install."""
    write_python_stub(directory / "bin/python3", "3.15")
    (directory / "bin/cat").symlink_to(shutil.which("cat"))
    (directory / ".venv").mkdir(exist_ok=True)
    for name in ("Makefile", ".python-version", "pyproject.toml", "constraints.txt"):
        shutil.copy2(REPOSITORY_ROOT / name, directory)
    (directory / ".venv/.installed").touch()
    return subprocess.run(
        [shutil.which("make"), "--dry-run", "install"],
        cwd=directory,
        env={"PATH": str(directory / "bin"), "HOME": str(directory)},
        capture_output=True,
        text=True,
    )


@pytest.mark.parametrize("interpreter", ["bin/python3.14", ".pyenv/versions/3.14.2/bin/python"])
@pytest.mark.parametrize(("venv_version", "is_rebuilt"), [("3.11", True), ("3.14", False)])
def test_make_rebuilds_a_venv_of_another_python(tmp_path, interpreter, venv_version, is_rebuilt):
    write_python_stub(tmp_path / interpreter, "3.14")
    write_python_stub(tmp_path / ".venv/bin/python", venv_version)
    result = run_make_dry(tmp_path)
    assert result.returncode == 0
    assert ("-m venv --clear" in result.stdout) == is_rebuilt


def test_make_explains_how_to_install_a_missing_python(tmp_path):
    result = run_make_dry(tmp_path)
    (error_line,) = result.stderr.splitlines()
    assert result.returncode and "pyenv install 3.14" in error_line
