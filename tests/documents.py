"""The code blocks of the manual."""

import re
from pathlib import Path


def code_blocks(page, language):
    text = (Path(__file__).parents[1] / "docs" / page).read_text()
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
