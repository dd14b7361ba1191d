"""Sphinx settings. The build runs every lesson, and needs no network."""

from importlib.metadata import version as installed_version
from pathlib import Path

from sphinx_gallery.sorting import ExplicitOrder

project = "pymc-newhyp"
release = installed_version(project)

extensions = ["myst_parser", "numpydoc", "sphinx.ext.autodoc", "sphinx_gallery.gen_gallery"]
source_suffix = {".rst": "restructuredtext", ".md": "markdown"}
exclude_patterns = ["_build"]
default_role = "literal"

myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3

autodoc_member_order = "bysource"
autodoc_typehints = "none"
numpydoc_show_class_members = False

lessons = sorted(path.name for path in Path("../examples").glob("lesson_*.py"))
scenarios = ["something_else.py", "growing_ar.py", "particle_ensemble.py"]
sphinx_gallery_conf = {
    "examples_dirs": "../examples",
    "gallery_dirs": "lessons",
    "filename_pattern": r"\.py$",
    "ignore_pattern": r"demo\.py$",
    "within_subsection_order": ExplicitOrder([*lessons, "*", *scenarios]),
    # A lesson that is unchanged can still be broken by a change to the library.
    "run_stale_examples": True,
    "download_all_examples": False,
    "write_computation_times": False,
}

html_theme = "pydata_sphinx_theme"
html_title = project
html_show_copyright = False
html_show_sourcelink = False
pages = [path.stem for path in Path().glob("*.md")]
# Lessons need the width for their code.
html_theme_options = {"secondary_sidebar_items": {page: ["page-toc"] for page in pages}}
html_sidebars = {page: [] for page in pages}
