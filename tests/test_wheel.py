"""The wheel is whole, and works with the base dependencies alone. `make test-install` really installs it."""

import os
import subprocess
import sys
import zipfile
from importlib.metadata import Distribution, distribution
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.support import metrics, unavailable

ROOT = Path(__file__).parent.parent


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    command = [sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, ROOT]
    built = subprocess.run(command, capture_output=True, text=True)
    if built.returncode and "No matching distribution found for hatchling" in built.stdout + built.stderr:
        unavailable("needs hatchling from the package index")
    assert built.returncode == 0, built.stdout + built.stderr
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        wheel.extractall(folder / "site")
    return folder / "site"


def files(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {path.relative_to(folder) for path in paths}


def dependencies(package):
    """What pip would install for it, as it is installed here."""
    found, waiting = {}, [(package, frozenset())]
    while waiting:
        package, extras = waiting.pop()
        for needed in map(Requirement, package.requires or ()):
            key = needed.name, frozenset(needed.extras)
            applies = not needed.marker or any(
                needed.marker.evaluate({"extra": one}) for one in {"", *extras}
            )
            if applies and key not in found:
                found[key] = distribution(needed.name)
                waiting.append((found[key], key[1]))
    return found.values()


def test_the_wheel_has_every_file_of_the_package_and_nothing_else(unpacked):
    assert files(unpacked / "isotron") == files(ROOT / "src" / "isotron")
    assert sorted(path.name.partition("-")[0] for path in unpacked.iterdir()) == ["isotron", "isotron"]
    assert list(unpacked.glob("*.dist-info/licenses/LICENSE"))


def test_the_wheel_runs_the_demo_with_only_its_base_dependencies(unpacked):
    base = Path("base").absolute()
    base.mkdir()
    for package in dependencies(Distribution.at(next(unpacked.glob("*.dist-info")))):
        for name in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (base / name).exists():
                (base / name).symlink_to(package.locate_file(name))

    def run(*arguments):
        environment = os.environ | {"PYTHONPATH": f"{unpacked}{os.pathsep}{base}"}
        command = [sys.executable, "-S", "-m", "isotron", *arguments]  # -S hides the installed packages.
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    trained = run("train", "demo", "data.train={path: python-stdlib, fraction: 0.02}", "train.steps=2")
    assert trained.returncode == 0, trained.stderr
    assert metrics("runs/demo", "eval")[-1]["step"] == 2
    refused = run("report", "runs/demo", "--out", "report.html")
    assert (refused.returncode, "isotron[report]" in refused.stderr) == (2, True), refused.stderr
