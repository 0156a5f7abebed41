import venv

import pytest


@pytest.fixture(scope="session")
def bare(tmp_path_factory):
    """A Python with neither glaunch nor torch, which also keeps a test cheap."""
    venv.create(folder := tmp_path_factory.mktemp("bare"), symlinks=True)
    return folder / "bin/python"
