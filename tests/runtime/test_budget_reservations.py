"""Reservations, which limit the overshoot of concurrent model calls to one response."""

import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

import engine
from engine import Usage
from support.machines import load_test_machine, run_test_machine
from support.run_cases import ExpectedError, assert_run_result


class ConcurrentModel:
    """Responds with `output_tokens` in order, repeating the last, after enough yields for all calls to start."""

    def __init__(self, *output_tokens, input_tokens=10):
        self._output_tokens = output_tokens
        self._input_tokens = input_tokens
        self._active_count = 0
        self.max_active_count = 0
        self.usages = []

    async def stream(self, request):
        output_tokens = self._output_tokens[min(len(self.usages), len(self._output_tokens) - 1)]
        usage = Usage(self._input_tokens, output_tokens, cost=(self._input_tokens + 8 * output_tokens) / 1e6)
        self.usages.append(usage)
        self._active_count += 1
        self.max_active_count = max(self.max_active_count, self._active_count)
        for _ in range(60):
            await asyncio.sleep(0)
        self._active_count -= 1
        yield engine.Done(engine.Message("assistant", "ok"), usage)


def build_machine(budget, max_tokens=None, ask="{ask: hi}"):
    model = f"model: {{max_tokens: {max_tokens}}}\n" if max_tokens else ""
    return f"{model}budget: {{{budget}}}\nsteps: [{{for_each: range(50), concurrency: 50, do: {ask}}}]"


@given(
    output_tokens=st.lists(st.integers(1, 2000), min_size=1, max_size=8),
    input_tokens=st.sampled_from([10, 3000]),
    max_tokens=st.sampled_from([None, 2000]),
    budget=st.sampled_from([("tokens", 2000), ("tokens", 40_000), ("cost", 0.01), ("cost", 0.4)]),
)
def test_overshoot_is_at_most_one_response(output_tokens, input_tokens, max_tokens, budget):
    key, limit = budget
    model = ConcurrentModel(*output_tokens, input_tokens=input_tokens)
    error_kind = None
    try:
        run_test_machine(build_machine(f"{key}: {limit}", max_tokens), model=model, store=None)
    except engine.EngineError as error:
        error_kind = error.kind
    amounts = [getattr(usage, key) for usage in model.usages]
    assert sum(amounts[:-1]) < limit + 1e-9
    if len(amounts) < 50:
        assert (error_kind, sum(amounts) >= limit - 1e-9) == ("budget", True)
    else:
        assert error_kind is None


@pytest.mark.parametrize(("budget", "max_tokens"), [("tokens: 50000", 100), ("cost: 20", None), ("cost: 0.2", 100)])
def test_calls_that_fit_stay_concurrent(budget, max_tokens):
    model = ConcurrentModel(100)
    assert len(run_test_machine(build_machine(budget, max_tokens), model=model)) == 50
    assert model.max_active_count >= 40


def test_step_budget_holds_calls_back():
    machine = "- {for_each: range(50), concurrency: 50, do: {ask: hi}, budget: {tokens: 2000}}"
    assert_run_result(machine, ExpectedError("budget", "tokens=2,000"), model=(model := ConcurrentModel(990)))
    assert len(model.usages) == 2


def test_waiting_for_capacity_does_not_count_against_timeout(advance_clock):
    class SlowModel(ConcurrentModel):
        async def stream(self, request):
            await asyncio.sleep(0)
            advance_clock(40)
            async for event in super().stream(request):
                yield event

    machine = build_machine("tokens: 2000", ask="{ask: hi, timeout: 1m}")
    assert len(run_test_machine(machine, model=SlowModel(1))) == 50


@pytest.mark.parametrize("is_stalled", [False, True], ids=["error", "timeout"])
def test_broken_stream_counts_against_budget(is_stalled, advance_clock):
    requests = []

    class BrokenModel:
        async def stream(self, request):
            requests.append(request)
            yield engine.TextDelta("x" * 4000)
            if is_stalled:
                advance_clock(61)
                await asyncio.Future()
            yield engine.Error("connection lost")

    machine = "budget: {tokens: 2000}\nsteps: [{ask: hi, retry: 9, timeout: 1m}]"
    assert_run_result(machine, ExpectedError("budget", "tokens=2,000"), model=BrokenModel())
    assert len(requests) == 2


class StalledModel:
    """Streams about 1,000 tokens, and then exceeds a timeout of one minute."""

    def __init__(self, advance_clock):
        self._advance_clock = advance_clock
        self.call_count = 0

    async def stream(self, request):
        self.call_count += 1
        yield engine.TextDelta("x" * 4000)
        self._advance_clock(61)
        await asyncio.Future()


@pytest.mark.parametrize("limit", ["tokens: 2000", "model_calls: 2"])
@pytest.mark.parametrize("owner", ["run", "step"])
def test_timed_out_stream_counts_against_budget_after_a_resume(owner, limit, advance_clock):
    model = StalledModel(advance_clock)
    body = "[{ask: hi, timeout: 1m, on_error: continue, catch: [timeout]}, {ask_person: Confirm.}]"
    run_limit, step_limit = (limit, "steps: 99") if owner == "run" else ("steps: 99", limit)
    source = f"budget: {{{run_limit}}}\nsteps: [{{for_each: range(5), budget: {{{step_limit}}}, do: {body}}}]"
    paused = load_test_machine(source).run(model=model)
    paused = engine.resume(paused.run_id, paused.requests[0].answer("yes"), model=model)
    with pytest.raises(engine.EngineError, match=f"the {owner} reached its budget"):
        engine.resume(paused.run_id, paused.requests[0].answer("yes"), model=model)
    assert model.call_count == 2


def test_step_budget_allows_a_resume_to_repeat_the_call_that_failed_the_run(advance_clock):
    machine = load_test_machine("steps: [{ask: hi, timeout: 1m, budget: {model_calls: 1}}]")
    with pytest.raises(engine.EngineError, match="timeout") as exc_info:
        machine.run(model=StalledModel(advance_clock))
    result = engine.resume(exc_info.value.run_id, model=ConcurrentModel(1))
    assert (result.output, result.usage.model_calls) == ({"text": "ok"}, 2)
