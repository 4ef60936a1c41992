"""What holds for every page: its links lead somewhere, and a test takes each of its examples."""

import ast
import re

import pytest

from tests.documents import PAGES, anchor_of, examples_in, prose_of
from tests.repository import CHECKOUT
from tunery_cli.main import tunery

each_page = pytest.mark.parametrize("page", sorted(PAGES))


def examples_taken_by(source):
    calls = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Call))
    for call in calls:
        if isinstance(call.func, ast.Name) and call.func.id == "example":
            address, number, *_ = *map(ast.literal_eval, call.args), 1
            yield address, number


@pytest.fixture(scope="module")
def tested():
    sources = (path.read_text() for path in CHECKOUT.glob("tests/**/test_*.py"))
    return {
        each for text in sources if "tests.documents" in text for each in examples_taken_by(text)
    }


@each_page
def test_a_test_takes_every_example(page, tested):
    untested = examples_in(page, PAGES[page].read_text()).keys() - tested
    assert not untested, f"Run each in a test: {[f'example{each}' for each in sorted(untested)]}"


def test_examples_are_found_wherever_a_page_has_them():
    text = "# A `b`\n```sh\n# c\n```\n\n1. Step\n\n   ```\n   d\n   ```\n## E?\n~~~toml\nf\n~~~\n"
    assert examples_in("p.md", text) == {
        ("p.md#a-b", 1): "# c\n",
        ("p.md#a-b", 2): "d\n",
        ("p.md#e", 1): "f\n",
    }
    source = "run(example('p.md#e'), example('p.md#a-b', 2))  # example('p.md#a-b')"
    assert set(examples_taken_by(source)) == {("p.md#e", 1), ("p.md#a-b", 2)}


@each_page
def test_every_link_leads_somewhere(page):
    for file, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", prose_of(PAGES[page])):
        target = PAGES[page].parent / (file or page)
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose_of(target), re.MULTILINE)
            assert anchor in map(anchor_of, headings), f"{file}#{anchor}"


@each_page
def test_every_command_and_flag_exists(page):
    text = PAGES[page].read_text()
    for words in re.findall(r"(?:^|`|\| )tunery ([a-z][^`|#\n]*)", text, re.MULTILINE):
        command, words = tunery, words.split()
        while words and hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        flags = {
            flag for option in command.params for flag in (*option.opts, *option.secondary_opts)
        }
        assert set(re.findall(r"--[a-z-]+", " ".join(words))) <= flags


def test_the_readme_leads_to_every_page_and_the_cli_page_has_every_command():
    readme, commands = PAGES["README.md"].read_text(), PAGES["cli.md"].read_text()
    for page in PAGES.keys() - {"README.md"}:
        assert f"({PAGES[page].relative_to(CHECKOUT)})" in readme
    for name in tunery.commands:
        assert f"tunery {name}" in commands
