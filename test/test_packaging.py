"""A built wheel works away from the checkout, and installs beside any supported torch and Python."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from fxfuser.core.versions import TESTED

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A folder with the wheel unpacked in it."""
    source, site = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("site")
    shutil.copytree(ROOT / "fxfuser", source / "fxfuser", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.py", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    build = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True, timeout=300)
    (wheel,) = source.glob("dist/*.whl")
    zipfile.ZipFile(wheel).extractall(site)
    return site


def requirements(site, extra="", python="3.11"):
    """Returns the versions that the wheel allows of each package that it needs, with this extra and on this Python."""
    (wheel,) = metadata.distributions(name="fxfuser", path=[str(site)])
    assert python in SpecifierSet(wheel.metadata["Requires-Python"])
    setting = {"extra": extra, "python_version": python}
    needed = (r for r in map(Requirement, wheel.requires) if r.marker is None or r.marker.evaluate(setting))
    allowed = {}
    for requirement in needed:
        allowed[requirement.name] = allowed.get(requirement.name, SpecifierSet()) & requirement.specifier
    return allowed


@pytest.mark.parametrize("extra", ["", "cu12", "cu13", "thunder", "demo", "bench", "test", "lint"])
def test_pip_has_no_reason_to_replace_a_newer_torch(site, extra):
    assert requirements(site, extra)["torch"] == ">={}.{}".format(*TESTED["torch"].oldest)


def test_the_wheel_allows_only_a_tested_numba_cuda(site):
    allowed = requirements(site)["numba-cuda"].filter(f"0.{minor}.9" for minor in range(20, 60))
    assert {TESTED["numba-cuda"].includes(version) for version in allowed} == {True}


@pytest.mark.parametrize("extra", ["thunder", "bench", "test"])
def test_extras_ask_for_thunder_only_where_it_can_be_installed(site, extra):
    assert requirements(site, extra, "3.13")["lightning-thunder"] == "==0.2.6"
    assert "lightning-thunder" not in requirements(site, extra, "3.14")


def test_a_wheel_runs_the_readme_example(site, tmp_path):
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    # torch must find the backend before anything imports it.
    assert example.index('backend="fxfuser"') < example.index("import fxfuser")
    (tmp_path / "example.py").write_text(f"{example}\nprint(fxfuser.__file__)\n")
    environment = {**os.environ, "PYTHONPATH": str(site)}
    result = subprocess.run(
        [sys.executable, "example.py"], cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=300
    )
    assert result.returncode == 0, result.stderr
    assert "kernel launches: 1" in result.stdout and str(site) in result.stdout
    assert "dagre" in (tmp_path / "plan.html").read_text()


def test_private_torch_names_stay_in_one_module():
    private = re.compile(r"torch\._(?!_)|torch\.\w+\._[a-z]|\._schema\b")
    sources = {path.relative_to(ROOT).as_posix(): path.read_text() for path in (ROOT / "fxfuser").rglob("*.py")}
    # The backend registers itself even if `torch_internals` cannot be imported.
    sources["fxfuser/backend.py"] = sources["fxfuser/backend.py"].replace("torch._dynamo import register_backend\n", "")
    # These two are public, and options are read even if `torch_internals` cannot be imported.
    sources["fxfuser/core/inductor_options.py"] = sources["fxfuser/core/inductor_options.py"].replace(
        "torch._inductor import list_mode_options, list_options\n", ""
    )
    assert [name for name, source in sources.items() if private.search(source)] == ["fxfuser/core/torch_internals.py"]
    # Of Inductor it takes the hooks and the settings of the cache, and no pass or code generator.
    taken = re.findall(r"_inductor(?:\.| import )(\w+)", sources["fxfuser/core/torch_internals.py"])
    assert set(taken) == {"codecache", "config", "output_code"}
