"""Selecting tests by whether this host has a sandbox, and simulating one that does not."""

import os
from pathlib import Path

import pytest

from engine.runtime.bubblewrap import SandboxUnavailableError, find_bubblewrap


def has_sandbox():
    try:
        return bool(find_bubblewrap())
    except SandboxUnavailableError:
        return False


requires_sandbox = pytest.mark.skipif(not has_sandbox(), reason="needs a working bubblewrap")


def install_fake_bubblewrap(directory, monkeypatch, script="echo 'No permissions to create new namespace' >&2; exit 1"):
    """Put a `bwrap` that runs `script` first on PATH. `directory` must be outside the workspace for it to be used."""
    Path(directory).mkdir(parents=True)
    (executable := Path(directory, "bwrap")).write_text(f"#!/bin/sh\n{script}\n")
    executable.chmod(0o755)
    monkeypatch.setenv("PATH", f"{executable.parent.resolve()}{os.pathsep}{os.environ['PATH']}")
