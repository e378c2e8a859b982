"""A worker applies the sandbox, and rejects a command that it cannot confine."""

from pathlib import Path

import pytest

from support.machines import write_test_file
from support.sandbox import requires_sandbox

pytestmark = pytest.mark.cluster

MACHINE = """
permissions: {shell: sandbox, read: deny, sandbox: {read: [granted]}}
steps: [{call: std/shell, with: {command: cat granted other, check: false}}]
"""


@requires_sandbox
def test_worker_applies_the_grant(cluster):
    machine_file = write_test_file(MACHINE)
    for name in ("granted", "other"):
        Path(name).write_text(name)
    cluster.start_worker()
    assert cluster.run_machine(machine_file).json["stdout"] == "granted"


def test_worker_without_a_sandbox_rejects_the_command(cluster):
    machine_file = write_test_file(MACHINE)
    cluster.start_worker(PATH="")
    result = cluster.run_machine(machine_file)
    assert result.code == 1 and "install bubblewrap" in result.err
