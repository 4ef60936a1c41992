"""Each call that the prose and the tables show, such as `job(id)`, fits the real function."""

import ast
import functools
import inspect
import re

import pytest

import tunery
import tunery_compiler
from tests.documents import PAGES, prose_of

OWNERS = {
    "python.md": (tunery, tunery.Client, tunery.CompiledModel),
    "library.md": (tunery_compiler,),
}
SHOWN = [
    (page, name, arguments)
    for page in OWNERS
    for name, arguments in re.findall(r"`([\w.]+)\(([^`]*)\)`", prose_of(PAGES[page]))
]


def real_signature(page, name):
    first, *rest = name.split(".")
    found = (getattr(owner, first) for owner in OWNERS[page] if first in dir(owner))
    signatures = (inspect.signature(functools.reduce(getattr, rest, each)) for each in found)
    (signature,) = {tuple(each.parameters): each for each in signatures}.values()
    return signature.replace(parameters=[p for n, p in signature.parameters.items() if n != "self"])


@pytest.mark.parametrize(("page", "name", "arguments"), SHOWN, ids=[each[1] for each in SHOWN])
def test_a_call_as_shown_gives_each_argument_to_the_parameter_of_its_name(page, name, arguments):
    real = real_signature(page, name)
    shown = ast.parse(f"def shown({arguments}): pass").body[0].args
    names = [argument.arg for argument in shown.args]
    defaults = dict(zip(reversed(names), map(ast.literal_eval, shown.defaults[::-1]), strict=False))
    by_position = [each for each in names if each not in defaults]
    by_name = [*defaults, *(argument.arg for argument in shown.kwonlyargs)]
    expected = {each: each for each in (*by_position, *by_name)}
    if shown.vararg:
        by_position.append("one more")
        expected[shown.vararg.arg] = ("one more",)
    if shown.kwarg:
        by_name.append("another")
        expected[shown.kwarg.arg] = {"another": "another"}

    assert real.bind(*by_position, **{each: each for each in by_name}).arguments == expected
    for each, default in defaults.items():
        assert default is ... or real.parameters[each].default == default


def test_the_page_shows_every_method_of_the_client():
    methods = {name for name in dir(tunery.Client) if not name.startswith("_")}
    assert methods <= {name for _, name, _ in SHOWN}
