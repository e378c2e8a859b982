"""`retry` on a cluster repeats no non-idempotent call."""

from pathlib import Path

import pytest

from support.machines import write_test_file

pytestmark = pytest.mark.cluster

TOOLS_SOURCE = """
    import engine

    def charge_card() -> None:
        with open("calls", "a") as calls:
            print("charge", file=calls)

    def send_receipt():
        with open("calls", "a") as calls:
            print("send", file=calls)
        raise engine.OutcomeUnknownError("the connection was lost")
"""


def test_completed_call_is_reused_and_an_unknown_outcome_pauses(cluster):
    write_test_file(TOOLS_SOURCE, "tools.py")
    file = write_test_file("steps: [{retry: 2, do: [{call: ./tools.py:charge_card}, {call: ./tools.py:send_receipt}]}]")
    cluster.start_worker()
    assert cluster.run_machine(file).code == 3
    assert cluster.resume_run("--deny").code == 3
    assert cluster.resume_run("--answer", '{"sent": true}').json == {"sent": True}
    assert Path("calls").read_text().split() == ["charge", "send"]
