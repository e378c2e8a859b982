"""Helpers for the subprocesses of a run. Each subprocess leads its own process group."""

import os
import signal
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress

from engine.language.values import Json, to_text

_INHERITED_VARIABLES = ["PATH", "HOME", "LANG", "TMPDIR"]
if sys.platform == "win32":  # most Windows programs need these to start
    _INHERITED_VARIABLES += ["SYSTEMROOT", "COMSPEC", "PATHEXT", "USERPROFILE", "TEMP", "TMP"]


def build_subprocess_environment(variables: Mapping[str, Json]) -> dict[str, str]:
    """Return `variables` plus a fixed set of inherited variables, none of which can hold a key."""
    inherited = {name: os.environ[name] for name in _INHERITED_VARIABLES if name in os.environ}
    return inherited | {name: to_text(value) for name, value in variables.items()}


def terminate_process_group(leader_pid: int, force: bool) -> None:
    """Send SIGTERM, or SIGKILL with `force`, to the group of `leader_pid`. On Windows, always kill the process tree."""
    with suppress(OSError):  # the group has already exited
        if sys.platform == "win32":
            subprocess.run(["taskkill", "/F", "/T", "/PID", str(leader_pid)], capture_output=True, check=False)
        else:
            os.killpg(leader_pid, signal.SIGKILL if force else signal.SIGTERM)
