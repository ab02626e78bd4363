"""Four folders install as one package, so nothing finds a new subpackage or data file by itself."""

import shutil
import tomllib
import zipfile
from pathlib import PurePosixPath

from scripts import ROOT, run_script

PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
FOLDERS = PYPROJECT["tool"]["setuptools"]["package-dir"]


def installed_paths():
    """Return where each source file belongs in an installation."""
    return {
        PurePosixPath(*package.split("."), *path.relative_to(ROOT / folder).parts)
        for package, folder in FOLDERS.items()
        for path in (ROOT / folder).rglob("*")
        if path.is_file() and "__pycache__" not in path.parts and not path.name.startswith(".")
    }


def test_pyproject_lists_every_package():
    packages = {".".join(path.parent.parts) for path in installed_paths() if path.suffix == ".py"}
    assert sorted(PYPROJECT["tool"]["setuptools"]["packages"]) == sorted(packages)


def test_wheel_holds_every_source_file_and_nothing_else(tmp_path):
    # Build from a copy: setuptools would reuse stale files under build/, and leave new ones.
    for folder in FOLDERS.values():
        shutil.copytree(ROOT / folder, tmp_path / folder)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    run_script("-m", "build", "--wheel", "--no-isolation", folder=tmp_path)

    (wheel,) = (tmp_path / "dist").glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        held = {PurePosixPath(name) for name in archive.namelist() if ".dist-info/" not in name}
    assert held == installed_paths()


def test_a_plain_tape_loads_none_of_what_can_wait(tmp_path):
    code = (
        "import sys, gradtape as gt; w = gt.Variable(1.0)\n"
        "with gt.GradientTape() as tape: y = w * w\n"
        "tape.gradient(y, w); print(*sys.modules); assert w.to('cpu:1').device == 'cpu:1'"
    )
    loaded = run_script("-c", code, folder=tmp_path).stdout.split()
    later = ["devices.placer", "explain", "graph.function", "nn", "transforms.tangents"]
    assert "gradtape.sweep" in loaded
    assert [name for name in later if f"gradtape.{name}" in loaded] == []


def test_import_loads_no_library_but_numpy(tmp_path):
    code = (
        "import sys, numpy; before = set(sys.modules); import gradtape\n"
        "print(*{name.partition('.')[0] for name in set(sys.modules) - before}"
        " - sys.stdlib_module_names - {'numpy'})"
    )
    assert run_script("-c", code, folder=tmp_path).stdout.split() == ["gradtape"]
