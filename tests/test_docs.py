"""The code in the README, the manual and the docstrings runs."""

import doctest
import importlib
import pkgutil
import re
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

import pymc_newhyp as nh

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
DOCTESTS = [
    test
    for module in pkgutil.walk_packages(nh.__path__, "pymc_newhyp.")
    for test in doctest.DocTestFinder().find(importlib.import_module(module.name))
    if test.examples
]


@pytest.fixture(autouse=True)
def leave_no_files_or_figures(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")
    yield
    plt.close("all")


def run(page):
    text, namespace = page.read_text(encoding="utf-8"), {"__name__": "__main__"}
    for block in BLOCK.finditer(text):
        # Blank lines in front make a traceback point at the page's own line.
        padding = "\n" * text.count("\n", 0, block.start(1))
        exec(compile(padding + block[1], page, "exec"), namespace)


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if BLOCK.search(page.read_text(encoding="utf-8"))],
    ids=lambda page: page.name,
)
def test_page_runs(page):
    run(page)


def test_blocks_share_names_and_an_error_gives_its_line(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("```python\nx = 0\n```\ntext\n```python\n1 / x\n```\n")
    with pytest.raises(ZeroDivisionError) as caught:
        run(page)
    assert caught.traceback[-1].lineno + 1 == 6


@pytest.mark.parametrize("example", DOCTESTS, ids=lambda example: example.name)
def test_docstring_example(example):
    assert doctest.DocTestRunner(verbose=False).run(example).failed == 0


def test_api_page_has_every_public_name():
    page = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    assert set(re.findall(r":: pymc_newhyp\.(\w+)(?:\(\))?$", page, re.MULTILINE)) == set(
        nh.__all__
    )
