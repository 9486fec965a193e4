"""The docstrings that the API reference is made of: their examples, arguments and fields."""

import doctest
import inspect
import re
from typing import is_typeddict

import pytest

import lit_data
import lit_data.testing
from tests.manual.pages import ROOT

PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (lit_data, lit_data.testing)
    for name in module.__all__
}
CLASSES = [each for each in PUBLIC.values() if inspect.isclass(each)]


def name_of(each):
    return each.__name__


def documented(each, section):
    _, _, below = inspect.cleandoc(each.__doc__).partition(f"\n{section}:\n")
    return set(re.findall(r"^    (\w+): ", below.split("\n\n")[0], re.MULTILINE))


@pytest.mark.parametrize("kind", CLASSES, ids=name_of)
def test_a_class_has_an_example_that_runs_by_itself(kind, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scope = {"__name__": "__main__"}
    example = doctest.DocTestParser().get_doctest(kind.__doc__, scope, kind.__name__, None, 0)
    failed, attempted = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(example)
    assert attempted
    assert not failed


@pytest.mark.parametrize("each", PUBLIC.values(), ids=name_of)
def test_every_argument_and_batch_field_is_documented(each):
    if is_typeddict(each):
        fields = set(each.__annotations__) - {"is_padding", "variant"}  # Every family has those.
        if each is lit_data.SuperResolutionBatch:  # It refers to that for the rest.
            fields -= documented(lit_data.TextToImageBatch, "Attributes") - {"image"}
        assert documented(each, "Attributes") == fields
    else:
        is_plain = inspect.isclass(each) and not inspect.isfunction(each.__init__)
        arguments = set() if is_plain else set(inspect.signature(each).parameters)
        section = "Attributes" if each.__name__.endswith("Files") else "Args"
        assert documented(each, section) == arguments


def test_the_reference_has_every_public_name_once():
    pages = "".join(page.read_text() for page in ROOT.glob("docs/api/*.md"))
    assert sorted(re.findall(r"^::: (.*)", pages, re.MULTILINE)) == sorted(PUBLIC)
