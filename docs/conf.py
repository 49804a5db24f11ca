"""Sphinx's settings. The source is the whole repository, so that a page's links work there and on the site alike."""

import re
import shutil
from pathlib import Path

project = html_title = "circutils"
root_doc = "docs/index"
include_patterns = [
    "README.md",
    "CHANGELOG.md",
    "data/README.md",
    "docs/*.md",
    "figures/README.md",
    "notebooks",
    "notebooks/**",
]
exclude_patterns = ["**/.*", "**/results", "notebooks/start_here.ipynb"]
extensions = ["myst_nb", "sphinx.ext.autodoc"]

html_theme = "furo"
html_static_path = ["static"]
html_css_files = ["site.css"]
html_show_copyright = html_copy_source = False
myst_enable_extensions = ["dollarmath", "html_image"]
myst_heading_anchors = 3
nb_execution_mode = "off"  # notebooks are committed with their outputs
nb_output_stderr = "remove"

default_role = "literal"  # docstrings mark code as Markdown does
autodoc_default_options = {"members": True, "undoc-members": True}
autodoc_preserve_defaults = True
autodoc_typehints = "none"
maximum_signature_line_length = 100
toc_object_entries_show_parents = "hide"


def link_pages(app, name, source):
    """A link to a gallery or an explorer should open it. MyST would offer it as a download."""
    if Path(app.env.doc2path(name)).suffix == ".md":
        source[0] = re.sub(r"\[([^\]]+)\]\(([\w./-]+\.html)\)", r'<a href="\2">\1</a>', source[0])


def lower_anchors(app, name, source):
    """JupyterLab's anchors keep a heading's capitals, and the site's do not."""
    source[0] = re.sub(r"\]\(#[A-Z]\w*\)", lambda link: link[0].lower(), source[0])


def copy_galleries(app, error):
    for gallery in ("laptop", "mechanisms", "benchmarks"):
        shutil.copytree(
            app.srcdir / "figures" / gallery, app.outdir / "figures" / gallery, dirs_exist_ok=True
        )


def setup(app):
    app.connect("source-read", link_pages)
    app.connect("source-read", lower_anchors)
    app.connect("build-finished", copy_galleries)
