"""The manual's pages, and the examples in them."""

import re
import subprocess
from collections import Counter

from tests.repository import CHECKOUT

PAGES = {
    page.name: page
    for page in (CHECKOUT / "README.md", CHECKOUT / "CHANGELOG.md", *CHECKOUT.glob("docs/*.md"))
}

_BLOCK = r"^(?P<indent> *)(?P<fence>`{3,}|~{3,})[^\n]*\n(?P<code>.*?)^ *(?P=fence)$"
_HEADING = r"^#+ (?P<heading>[^\n]*)"
_FLAGS = re.DOTALL | re.MULTILINE


def example(address, number=1):
    """The first fenced block under a heading, or a later one: `example("cli.md#jobs", 2)`.

    Write both arguments as literals. `manual/test_pages.py` reads these calls to find the
    examples that no test takes.
    """
    page = address.partition("#")[0]
    return examples_in(page, PAGES[page].read_text())[address, number]


def examples_in(page, text):
    """Each block's code, by the arguments that `example` takes for it."""
    found, counts, address = {}, Counter(), page
    for part in re.finditer(f"{_BLOCK}|{_HEADING}", text, _FLAGS):
        if part["heading"]:
            address = f"{page}#{anchor_of(part['heading'])}"
        else:
            counts[address] += 1
            found[address, counts[address]] = re.sub(f"(?m)^{part['indent']}", "", part["code"])
    return found


def prose_of(path):
    return re.sub(_BLOCK, "", path.read_text(), flags=_FLAGS)


def anchor_of(heading):
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


def adapted(code, replacements):
    """With a test's own hosts, paths and ids in place of the example's. Each must be there."""
    for theirs, ours in replacements.items():
        assert theirs in code, f"The example has no {theirs!r}."
        code = code.replace(theirs, str(ours))
    return code


def exported(script):
    """The Tunery settings that a shell has after it has run `script`."""
    output = subprocess.check_output(["/bin/sh", "-ec", f"{script}\nenv"], env={}, text=True)
    return dict(re.findall(r"^(TUNERY_\w+)=(.*)", output, re.MULTILINE))
