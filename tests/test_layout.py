"""The package is laid out as the architecture page says."""

import ast
import re
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FILES = sorted((ROOT / "pymc_newhyp").rglob("*.py"))
every_file = pytest.mark.parametrize("path", FILES, ids=lambda x: "/".join(x.parts[-2:]))


def layers():
    """The height of each folder and module in the page's table."""
    page = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    table = page.partition("## Folders")[2].partition("\n## ")[0]
    rows = [re.findall(r"`(\w+)(?:/|\.py)`", x) for x in re.findall(r"^\| (`.*?) \|", table, re.M)]
    return {name: -height for height, names in enumerate(rows) for name in names}


def part_of(path):
    return path.relative_to(ROOT / "pymc_newhyp").parts[0].removesuffix(".py")


def imports(path, top_level=False):
    tree = ast.parse(path.read_text(encoding="utf-8"))
    for node in tree.body if top_level else ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


@every_file
def test_imports_point_down(path):
    heights, own = layers(), part_of(path)
    for name in (x for x in imports(path) if x.startswith("pymc_newhyp.")):
        other = name.split(".")[1]
        assert other == own or heights[other] < heights[own], name


@every_file
def test_graphs_stay_behind_the_models_interface(path):
    if part_of(path) != "model":
        hidden = r"pytensor|bambi|pymc_newhyp\.model\.(pymc|backend|bambi)"
        assert not [name for name in imports(path) if re.match(hidden, name)]
        assert ".structure" not in path.read_text(encoding="utf-8")


@every_file
def test_private_names_of_pymc_are_in_one_file_and_not_imported_with_it(path):
    found = imports(path, top_level=path.name == "private.py")
    assert not [name for name in found if re.match(r"(pymc|pytensor)\b.*\._", name)]


def test_everything_imported_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    wanted = [*project["dependencies"], *project["optional-dependencies"]["bambi"]]
    declared = {re.match(r"[\w-]+", x)[0].replace("-", "_") for x in wanted}
    imported = {name.split(".")[0] for path in FILES for name in imports(path)}
    assert imported - sys.stdlib_module_names - declared == {"pymc_newhyp"}
