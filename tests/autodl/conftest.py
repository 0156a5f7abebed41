import os

import pytest

from .simulation import World


@pytest.fixture(autouse=True)
def no_real_account(monkeypatch, tmp_path):
    monkeypatch.delenv("AUTODL_TOKEN", raising=False)
    monkeypatch.setenv("GLAUNCH_HOME", str(tmp_path / "state"))
    # No test cuts the power, and waiting for the disk would be most of their time.
    monkeypatch.setattr(os, "fsync", lambda fd: None)


@pytest.fixture
def world(tmp_path):
    return World(tmp_path / "autodl")
