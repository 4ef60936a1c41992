"""The archives, from the oldest release's to the newest's."""

from pathlib import Path

import pytest

ARCHIVES = sorted(Path(__file__).parent.glob("*.tar.xz"))
# These three hold the jobs of one small model, and little else.
FULL = [path for path in ARCHIVES if path.name.partition(".")[0] not in ("001", "002", "003")]


def only(archives):
    """Limits a test that takes `saved` to these."""
    return pytest.mark.parametrize("saved", archives, ids=lambda path: path.name, indirect=True)
