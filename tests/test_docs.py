"""The README and the docs: their examples run, their links lead somewhere, their API is today's."""

import inspect
import re
import runpy
from pathlib import Path

import pytest

import cute_kernels as ck

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def read(page):
    return page.read_text(encoding="utf-8")


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", read(page), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    script = tmp_path / "example.py"  # a file, because the DSL reads a kernel's source
    script.write_text("\n".join(examples(page)), encoding="utf-8")
    runpy.run_path(str(script))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", read(page)):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", read(target).lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


@pytest.mark.parametrize("name", ck.__all__)
def test_the_api_page_has_every_signature(name):
    public, page = getattr(ck, name), " ".join(read(ROOT / "docs" / "api.md").split())
    parameters = inspect.signature(public).parameters.values()
    if inspect.isclass(public):
        row = re.search(rf"\| `{name}` \|(.*?)\|", page)[1]
        assert re.findall(r"`(\w+)`", row) == [p.name for p in parameters]
    else:
        bare = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])
        assert f"{name}{bare}" in page
