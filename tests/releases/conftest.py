import pytest

from tests.releases.archives import ARCHIVES
from tests.tar_files import untar


@pytest.fixture(params=ARCHIVES, ids=lambda path: path.name)
def saved(request, tmp_path):
    """An archive, unpacked as the home of the `store` fixture."""
    return untar(request.param, tmp_path / "home")
