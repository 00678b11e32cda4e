# ruff: noqa: E402
import pytest

from pipeline.support import console

console.configure()  # before the libraries read their environment
pytest.register_assert_rewrite("support")

import os

import torch
from hypothesis import settings
from support import tiny
from support.project import Project

os.environ.pop("MLFLOW_TRACKING_URI", None)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shared")
    tiny.save_model(folder / "llama")
    (folder / "text.txt").write_text(tiny.text(), "utf-8")
    return folder


@pytest.fixture
def project(shared, tmp_path):
    """Tests share one store, as a user's runs do."""
    return Project(shared / "llama", shared / "text.txt", shared / "store", tmp_path / "output")


@pytest.fixture
def seeded():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield
