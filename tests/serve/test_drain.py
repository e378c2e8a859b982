"""A server that is told to stop lets its active calls finish, and starts no others."""

import signal
from pathlib import Path

import pytest

from support.machines import write_test_file
from support.polling import wait_until
from support.serving import ServerProcess, count_gate_calls, write_gate_tool


def format_call(gate):
    return f"{{call: ./gate.py:hold, with: {{name: {gate}}}}}"


SEQUENCE = f"[{format_call('a')}, {format_call('next')}]"


@pytest.mark.parametrize(
    ("steps", "gates"),
    [(SEQUENCE, "a"), (f"[{{parallel: [{{id: x, do: {SEQUENCE}}}, {{id: y, do: {format_call('b')}}}]}}]", "ab")],
    ids=["sequential", "concurrent"],
)
def test_sigterm_leaves_no_call_in_doubt(steps, gates):
    write_gate_tool()
    write_test_file(f"steps: {steps}")
    Path("next").touch()
    with ServerProcess("serve", ".") as server:
        run_id = server.start_run("case")
        wait_until(lambda: all(map(count_gate_calls, gates)))
        server.process.terminate()
        wait_until(lambda: "stopping" in server.log)
        assert server.post_run("case").status_code == 503
        for gate in gates:
            Path(gate).touch()
        server.process.wait(60)
        assert (f"{run_id} case interrupted" in server.log, count_gate_calls("next")) == (True, 0)
    with ServerProcess("serve", ".") as restarted:
        assert restarted.get_run(run_id, wait=True)["status"] == "done"
    assert {count_gate_calls(gate) for gate in [*gates, "next"]} == {1}


def test_ctrl_c_interrupts_draining():
    write_gate_tool()
    write_test_file(f"steps: {SEQUENCE}")
    with ServerProcess("serve", ".") as server:
        run_id = server.start_run("case")
        wait_until(lambda: count_gate_calls("a"))
        server.process.terminate()
        wait_until(lambda: "stopping" in server.log)
        server.process.send_signal(signal.SIGINT)
        server.process.wait(20)
        assert f"{run_id} case interrupted" in server.log
