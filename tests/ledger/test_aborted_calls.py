"""Model calls that are cancelled before their response is complete."""

import asyncio

import pytest

from engine.cli.run_lookup import open_run
from engine.inspection.collector import collect_run_tree
from engine.inspection.timeline import build_timeline
from support.commands import run_cli
from support.machines import load_test_machine


class StalledModel:
    async def stream(self, request):
        await asyncio.Event().wait()
        yield


@pytest.mark.parametrize(
    "step",
    [
        "{id: slow, ask: First prompt, timeout: 0.5s, on_error: continue}",
        "{id: slow, ask: First prompt, timeout: 0.5s, budget: {tokens: 100000}, on_error: continue}",
        "{parallel: [{id: slow, ask: First prompt}, {id: other, ask: Second, timeout: 0.5s}], on_error: continue}",
    ],
)
def test_aborted_call_of_a_custom_client_is_shown(step):
    run_id = load_test_machine(f"steps: [{step}]").run(model=StalledModel()).run_id
    tree = run_cli("show", run_id).out
    assert "prompt: First prompt" in tree
    assert "the call timed out or was cancelled" in tree
    rows = build_timeline(asyncio.run(collect_run_tree(open_run(run_id, None))))
    assert [effect.is_aborted for row in rows if row.title == "slow" for effect in row.effects] == [True]
