"""What a release promises to keep."""

import re
import runpy
import subprocess
import sys

import pytest

import shoal
from shoal import demo

from support.jobs import write
from support.needs import ROOT


def test_the_interface_is_the_one_that_is_listed():
    tool = runpy.run_path(str(ROOT / "tools" / "list_interface.py"))
    assert tool["page"]() == tool["PAGE"].read_text(), (
        "the public interface may only grow. If that is all it did: python tools/list_interface.py"
    )


def packages_imported_by(code):
    """Those outside the standard library, in a Python of its own."""
    script = f"import sys; before = set(sys.modules); {code}; print(*set(sys.modules) - before)"
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    packages = {module.partition(".")[0] for module in printed.splitlines()[-1].split()}
    return packages - sys.stdlib_module_names


@pytest.mark.parametrize(
    ("code", "packages"),
    [
        ("import shoal", {"shoal"}),
        ("import shoal.cli; assert shoal.cli.invoke(['--help']) == 0", {"shoal", "click"}),
    ],
    ids=["import", "help"],
)
def test_starting_imports_nothing_slow(code, packages):
    assert packages_imported_by(code) == packages


def test_running_in_process_imports_only_what_it_needs():
    imported = packages_imported_by(
        "import shoal, shoal.demo; shoal.compile(shoal.demo.MODEL, ['CpuRef'])"
    )
    assert "numpy" in imported
    assert not imported & {"llvmlite", "numba", "onnx", "pyopencl", "ray"}


def test_one_folder_of_plugins_is_not_read_as_a_list_of_letters(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("mine.py", "raise SystemExit('the folder . was loaded')")
    write(
        "units/unit.py",
        "from shoal import backends\nclass Unit(backends.CpuRef): id = 'Unit'",
    )
    for option in {"plugin_dirs": "./units"}, {"plugins": "units/unit.py"}:
        with shoal.compile(demo.MODEL, "Unit", **option) as net:
            assert {backend for _, backend in net.placement} == {"Unit"}


def test_the_files_that_the_architecture_names_exist():
    paths = re.findall(r"`(\w+/[\w/]+(?:/|\.py))`", (ROOT / "docs/architecture.md").read_text())
    assert len(paths) > 30 and [path for path in paths if not (ROOT / path).exists()] == []
