"""The Python examples in the manual run, each page from top to bottom, and print what the page shows."""

import re
from pathlib import Path

import pytest

import matfree as mf

ROOT = Path(__file__).resolve().parent.parent
EXAMPLE = re.compile(r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", re.MULTILINE | re.DOTALL)
PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```python" in page.read_text()]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    names, examples = {"__name__": "example"}, EXAMPLE.findall(page.read_text())
    assert len(examples) == page.read_text().count("```python")
    for code, shown in examples:
        exec(compile(code, page.name, "exec"), names)
        printed = capsys.readouterr().out
        assert printed == (shown or printed)


def test_the_reference_lists_every_public_name():
    listed = set(re.findall(r"^::: (\S+)", (ROOT / "docs" / "api.md").read_text(), re.MULTILINE))
    public = [getattr(home, name) for home in (mf, mf.models, mf.riskaware, mf.io, mf.plots) for name in home.__all__]
    named = [each for each in public if callable(each) and each.__module__ not in listed]
    assert {f"{each.__module__}.{each.__name__}" for each in named} <= listed
