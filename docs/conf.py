"""Settings for the site: `sphinx-build --fail-on-warning docs build/site`.

The pages are plain Markdown. The menu and the reference are added here, while they are read.
"""

import re
from typing import Any

import typer
from typer.testing import CliRunner

import jaxstoi
from jaxstoi.cli import app

project, release = "jaxstoi", jaxstoi.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme, html_show_copyright, html_show_sourcelink = "furo", False, False
default_role, myst_heading_anchors, toc_object_entries_show_parents = "code", 3, "hide"
autodoc_typehints, autodoc_member_order, autodoc_inherit_docstrings = "none", "bysource", False
autodoc_mock_imports = ["torch", "torchmetrics"]


def _menu(index: str) -> str:
    """The pages that the index lists, under its headings."""
    sections = re.findall(r"^## (.*)\n((?:(?!## ).*\n)*)", index, re.M)
    return "".join(
        f"\n```{{toctree}}\n:hidden:\n:caption: {heading}\n"
        + "".join(f"{page}\n" for page in re.findall(r"^\| \[.*?\]\(([\w-]+)\.md\)", text, re.M))
        + "```\n"
        for heading, text in sections
    )


def _docstrings(_: str) -> str:
    own = ", ".join(name for name in jaxstoi.__all__ if name != "degradations")
    modules = {"jaxstoi": own, "jaxstoi.torch": "Loss, Metric", "jaxstoi.degradations": ""}
    return "".join(
        f"\n## `{module}`\n\n```{{eval-rst}}\n.. currentmodule:: {module}\n\n"
        f".. automodule:: {module}\n   :members: {names}\n```\n"
        for module, names in modules.items()
    )


def _help(_: str) -> str:
    return "".join(
        f"\n## `jaxstoi {name}`\n\n```text\n"
        f"{CliRunner().invoke(app, [name, '--help'], prog_name='jaxstoi').output}```\n"
        for name in typer.main.get_command(app).commands
    )


def _extend(_: Any, page: str, source: list[str]) -> None:
    if addition := {"index": _menu, "api": _docstrings, "command-line": _help}.get(page):
        source[0] += addition(source[0])


def setup(sphinx: Any) -> None:
    sphinx.connect("source-read", _extend)
