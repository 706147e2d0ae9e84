"""What an installation outside the checkout needs is in the wheel, or is declared."""

import ast
import os
import re
import subprocess
import sys
import tomllib
import zipfile
from importlib.metadata import packages_distributions
from pathlib import Path

from hatchling.builders.wheel import WheelBuilder

from tests.projects import Project

ROOT = Path(__file__).parent.parent
# Each is pinned by a declared package, whose version decides it.
COMES_WITH = {"botocore": "s3fs", "dagster_shared": "dagster", "yarl": "aiohttp"}


def normal(requirement):
    return re.sub(r"[-_.]+", "-", re.match(r"[\w.-]+", requirement)[0]).lower()


def imported_packages():
    for file in ROOT.glob("mm_assets/**/*.py"):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield node.module.partition(".")[0]


def test_the_wheel_holds_every_file_of_the_package_and_the_command(tmp_path):
    (path,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    files = (file for file in ROOT.glob("mm_assets/**/*") if file.is_file() and "__pycache__" not in file.parts)
    with zipfile.ZipFile(path) as wheel:
        packed = {name for name in wheel.namelist() if ".dist-info/" not in name}
        scripts = wheel.read(next(name for name in wheel.namelist() if name.endswith("entry_points.txt")))
    assert packed == {file.relative_to(ROOT).as_posix() for file in files}
    assert "mm_assets/orchestration/dagster.yaml" in packed and b"mm-assets = mm_assets.cli:main" in scripts


def test_every_import_is_a_dependency_or_in_an_extra():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [name for extra, names in project["optional-dependencies"].items() if extra != "dev" for name in names]
    declared, providers = set(map(normal, [*project["dependencies"], *extras])), packages_distributions()
    third_party = set(imported_packages()) - sys.stdlib_module_names - {"mm_assets", "_typeshed"}
    undeclared = [
        name
        for name in sorted(third_party)
        if not declared & set(map(normal, [COMES_WITH.get(name, name), *providers.get(name, [])]))
    ]
    assert "torch" in third_party and not undeclared


def test_building_verifying_and_loading_need_no_pytest(tmp_path):
    # As sitecustomize, the block reaches the processes that the build starts too.
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules.update(pytest=None, _pytest=None)\n")
    script = """
import sys
import mm_assets
from mm_assets import training
from mm_assets.shards.verify import verify

assert sys.modules["pytest"] is None
assert all(getattr(training, name) for name in training.__all__)
path = mm_assets.build(sys.argv[1]).path
assert not verify(path).problems and list(training.diffusion_loader(path))
"""
    project = Project(tmp_path / "project", rows=2)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (tmp_path, ROOT)))}
    subprocess.run([sys.executable, "-c", script, project.path], env=environment, check=True)


def test_no_text_installs_the_project_by_name():
    """It is on no index, where anyone could take the name."""
    folders = ("docs", "recipes", "examples", "benchmarks", "mm_assets")
    patterns = ("*.md", *(f"{folder}/**/*.{kind}" for folder in folders for kind in ("md", "py", "yaml", "html")))
    by_name = re.compile(r"mm[-_]assets\[|\b(pipx?|uv|uv tool) (install|add) +(-\S+ +)*['\"]?mm[-_]assets(?![\w/-])")
    files = [file for pattern in patterns for file in ROOT.glob(pattern)]
    found = [str(file.relative_to(ROOT)) for file in files if by_name.search(file.read_text(encoding="utf-8"))]
    assert ROOT / "README.md" in files and not found
