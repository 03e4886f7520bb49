"""The README and the manual run, and cover the public names."""

import re
from pathlib import Path

import pytest

import jaxmask as jm

ROOT = Path(__file__).parent.parent


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)


PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if examples(page)]


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "example"}
    for example in examples(page):
        exec(compile(example, page, "exec", dont_inherit=True), names)


def test_every_public_name_is_in_the_reference():
    reference = (ROOT / "docs/api.md").read_text("utf-8")
    assert sorted(re.findall(r"^::: jaxmask\.(\w+)", reference, re.MULTILINE)) == sorted(jm.__all__)
