"""The README and the manual say what the code does."""

import ast
import functools
import inspect
import operator
import re
import types

import pytest
from pages import ROOT, python_blocks

import replicax as rx

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
by_name = operator.attrgetter("name")
SLOW = dict.fromkeys(["models", "parameter-servers", "sharding", "many-hosts"], pytest.mark.slow)
WITH_EXAMPLES = [pytest.param(p, marks=SLOW.get(p.stem, ())) for p in PAGES if python_blocks(p)]


@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=by_name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for block in python_blocks(page):
        exec(compile(block, str(page), "exec"), namespace)
    assert not rx.has_strategy()


@pytest.mark.parametrize("page", PAGES, ids=by_name)
def test_names_and_files_exist_and_unrun_examples_parse(page):
    text = page.read_text()
    for name in set(re.findall(r"\brx\.(\w+(?:\.\w+)*)", text)):
        functools.reduce(getattr, name.split("."), rx)
    for path in re.findall(r"\b(?:examples|benchmarks|notebooks|tests)/[\w/]+\.\w+", text):
        assert (ROOT / path).exists() or f"build/{path}" in text, path
    for block in python_blocks(page, skipped=True):
        ast.parse(block)


def test_the_reference_has_every_public_name():
    listed = re.findall(r"^::: replicax\.(\w+)$", (ROOT / "docs/api.md").read_text(), re.MULTILINE)
    documented = [getattr(rx, name) for name in listed]
    for name, value in inspect.getmembers(rx):
        if not name.startswith("_") and not isinstance(value, types.ModuleType):
            assert value in documented, f"docs/api.md lacks {name}"
            assert value.__doc__, f"{name} has no docstring"


def test_the_quoted_messages_are_in_the_source():
    trees = (ast.parse(path.read_text()) for path in (ROOT / "src").rglob("*.py"))
    constants = (x for tree in trees for x in ast.walk(tree) if isinstance(x, ast.Constant))
    messages = "\n".join(str(constant.value) for constant in constants)
    quoted = re.findall(r'^\| "(.+?)" \|', (ROOT / "docs/errors.md").read_text(), re.MULTILINE)
    assert len(quoted) > 20
    assert [quote for quote in quoted if quote not in messages] == []
