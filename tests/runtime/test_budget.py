"""Budgets of a run, a step and a called machine."""

import asyncio
import time

import pytest

from engine import Usage
from support.machines import FakeModel, load_test_machine, write_test_file
from support.run_cases import ExpectedError, assert_run_result, parametrize_cases

FIVE_ASKS = "{for_each: range(5), do: {ask: hi}}"


def make_priced_model():
    return FakeModel(*["ok"] * 9, usage=Usage(input_tokens=60, output_tokens=40, cost=0.1))


@pytest.mark.parametrize(
    ("key", "limit", "call_count"),
    [("model_calls", 2, 2), ("tokens", 200, 2), ("tokens", 201, 3), ("cost", 0.3, 3), ("steps", 3, 2)],
)
def test_run_stops_before_call_that_exceeds_budget(key, limit, call_count):
    assert_run_result(
        f"budget: {{{key}: {limit}}}\nsteps: [{FIVE_ASKS}]",
        ExpectedError("budget", f"{key}={limit}"),
        model=(model := make_priced_model()),
    )
    assert len(model.requests) == call_count


@parametrize_cases(
    {
        "usage equal to the limit is allowed": (
            f"budget: {{model_calls: 5}}\nsteps: [{FIVE_ASKS}, {{compute: done}}]",
            "done",
            5,
        ),
        "run budget error cannot be caught or retried": (
            f"budget: {{model_calls: 1}}\nsteps: [{{do: {FIVE_ASKS}, on_error: continue, retry: 2}}]",
            ExpectedError("budget", "the run"),
            1,
        ),
        "step budget error can be caught and does not limit later steps": (
            f"""
            - {{id: a, do: {FIVE_ASKS}, budget: {{model_calls: 2}}, on_error: continue}}
            - ask: hi
            - compute: "{{{{ steps.a.error.kind }}}}"
            """,
            "budget",
            3,
        ),
        "step budget cannot exceed run budget": (
            f"budget: {{model_calls: 1}}\nsteps: [{{do: {FIVE_ASKS}, budget: {{model_calls: 9}}}}]",
            ExpectedError("budget", "the run"),
            1,
        ),
        "step budget is reset for each execution": (
            "- {for_each: range(3), do: {ask: hi, budget: {model_calls: 1}}}",
            [{"text": "ok"}] * 3,
            3,
        ),
        "step budget includes repairs and retries": (
            "- {id: a, ask: hi, returns: {n: integer}, retry: 3, budget: {model_calls: 4}}",
            ExpectedError("budget", "step `a`"),
            4,
        ),
        "concurrent branches cannot share the last call": (
            "budget: {model_calls: 2}\nsteps: [{for_each: range(5), concurrency: 5, do: {ask: hi}}]",
            ExpectedError("budget"),
            2,
        ),
        "called machine counts against caller budget": (
            "budget: {model_calls: 2}\nsteps: [{ask: hi}, {call: ./inner.yaml, on_error: continue}]",
            ExpectedError("budget", "the run"),
            2,
        ),
        "called machine budget error can be caught": (
            "- {call: ./inner.yaml, on_error: {compute: '{{ error.kind }}'}}",
            "budget",
            3,
        ),
    }
)
def test_nested_budgets(case):
    machine, expected, call_count = case
    write_test_file(f"budget: {{model_calls: 3}}\nsteps: [{FIVE_ASKS}]", "inner.yaml")
    assert_run_result(machine, expected, model=(model := make_priced_model()))
    assert len(model.requests) == call_count


def test_default_limit_is_one_thousand_model_calls():
    assert_run_result(
        "- {for_each: range(1001), do: {ask: hi}}", ExpectedError("budget", "1,000"), model=FakeModel(*["ok"] * 1000)
    )


def test_budget_option_overrides_only_named_limits():
    machine = f"budget: {{model_calls: 1, tokens: 300}}\nsteps: [{FIVE_ASKS}]"
    assert_run_result(machine, ExpectedError("budget", "tokens="), model=make_priced_model(), budget={"model_calls": 9})


@pytest.mark.parametrize(("limit", "message_part"), [("cost: 1", "no known price"), ("tokens: 5", "tokens=")])
def test_budget_applies_to_model_without_usage_data(limit, message_part):
    assert_run_result(
        f"budget: {{{limit}}}\nsteps: [{FIVE_ASKS}]",
        ExpectedError("budget", message_part),
        model=FakeModel(*["a long reply"] * 5),
    )


def test_result_contains_total_usage():
    usage = load_test_machine(f"steps: [{FIVE_ASKS}]").run(model=make_priced_model()).usage
    assert (usage.model_calls, usage.tokens, usage.cost) == (5, 500, pytest.approx(0.5))


@parametrize_cases(
    {
        "run": (
            "budget: {time: 0.05}\nsteps: [{call: @hang, on_error: continue}]",
            ExpectedError("budget", "time=0.05s"),
        ),
        "step": ("- {call: @hang, budget: {time: 0.02}, on_error: {compute: '{{ error.kind }}'}}", "budget"),
    }
)
def test_time_budget(case):
    assert_run_result(*case)


def test_time_budget_excludes_waiting_for_user(monkeypatch):
    skipped_seconds = []
    monkeypatch.setattr(asyncio.BaseEventLoop, "time", lambda _: time.monotonic() + sum(skipped_seconds))

    class SlowUser:
        async def approve(self, tool, arguments):
            skipped_seconds.append(3600)
            await asyncio.sleep(0.001)
            return True

    machine = "budget: {time: 1m}\nsteps: [{call: std/sleep, with: {seconds: 0.001}, approve: true}, {compute: done}]"
    assert_run_result(machine, "done", person=SlowUser())
