"""Runs the examples of each page, in order, in one folder: `python`, `sh`, and `yaml` as job.yaml."""

import re
import runpy
import shlex
from pathlib import Path

import pytest
import tifffile

from tests.support import CHECKOUT, noise, python

PAGES = [CHECKOUT / "README.md", CHECKOUT / "pipelines" / "README.md", *sorted((CHECKOUT / "docs").glob("*.md"))]


def examples(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def run_examples(page):
    """Gives what the page's Python wrote to stderr. A command or a program that fails is an AssertionError."""
    for job in examples(page, "yaml"):
        tifffile.imwrite("scan.tif", noise((20, 40, 50), "uint16"))
        Path("job.yaml").write_text(job)
    for command in "".join(examples(page, "sh")).splitlines():
        python("-m", *shlex.split(command))
    Path("example.py").write_text("\n".join(examples(page, "python")))
    return python("example.py").stderr


@pytest.mark.long
@pytest.mark.parametrize("page", [page for page in PAGES if examples(page, "python")], ids=lambda page: page.name)
def test_examples_run(page):
    assert "Traceback" not in run_examples(page)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#:]+)#?([^)]*)\)", page.read_text()):
        assert (page.parent / path).exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", (page.parent / path).read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_generated_files_are_current():
    for path, generate in runpy.run_path(str(CHECKOUT / "docs" / "generate.py"))["GENERATED"].items():
        assert (CHECKOUT / path).read_text() == generate(), "run `make docs`"
