"""The solved fit that many commands start from, and a copy of its new site."""

import shutil

import pytest

from tests import fitting


@pytest.fixture
def fitted(tmp_path_factory):
    return fitting.solved(tmp_path_factory)


@pytest.fixture
def oslo(fitted, tmp_path):
    return shutil.copytree(fitted.new_site, tmp_path / "oslo")
