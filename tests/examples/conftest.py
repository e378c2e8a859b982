import shutil
from pathlib import Path

import pytest

MACHINES_DIRECTORY = Path(__file__).parents[2] / "machines"


@pytest.fixture(autouse=True)
def copy_examples(isolate_environment):
    """Copy `machines/` into the test's working directory, so that commands use the same paths as its README."""
    shutil.copytree(MACHINES_DIRECTORY, "machines", ignore=shutil.ignore_patterns(".*", "__pycache__"))
