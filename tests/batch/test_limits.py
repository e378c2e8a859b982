"""A batch's shared budget, and a model's rate limit."""

import asyncio
import threading
import time
from contextlib import aclosing, suppress

import pytest

from engine.models import ProviderRouter
from engine.models.retries import RetryPolicy
from engine.runtime.model import Done
from support.batches import ECHO, get_prompt, pop_prompts, read_answers, read_results, run_batch, write_rows
from support.machines import write_test_file
from support.model_requests import collect_events, make_request
from support.model_server import ModelServer, make_error_response

RATE_LIMITED = make_error_response(429, "slow down", {"Retry-After": "0.01"})


def test_budget_spans_all_rows_and_repeated_commands(start_model_server):
    server = start_model_server()
    write_rows(*"abcdef")
    result = run_batch("--budget", "model_calls=2")
    assert (result.code, len(pop_prompts(server)), read_answers().count("failed")) == (1, 2, 4)
    assert {line["error"]["kind"] for line in read_results() if "error" in line} == {"budget"}
    assert "the batch reached its budget limit model_calls=2; to resume" in result.err
    assert (run_batch("--budget", "model_calls=2").code, pop_prompts(server), read_answers().count("failed")) == (
        1,
        [],
        4,
    )
    assert (run_batch("--budget", "model_calls=5").code, len(pop_prompts(server))) == (1, 3)
    assert (run_batch("--budget", "model_calls=6").code, len(pop_prompts(server)), read_answers()) == (
        0,
        1,
        [*"abcdef"],
    )


@pytest.mark.parametrize("limit", ["tokens=30", "cost=0.00002"])
def test_usage_of_removed_rows_counts_toward_the_budget(start_model_server, limit):
    server = start_model_server()
    options = ("--model", "openai:gpt-5-mini", "--concurrency", 1, "--budget", limit)
    write_rows("a", "b")
    assert run_batch(*options).code == 0
    write_rows("c", "b")
    assert (run_batch(*options).code, read_answers(), pop_prompts(server)) == (1, ["failed", "b"], ["a", "b"])


def test_batch_budget_error_bypasses_on_error_and_the_row_resumes(start_model_server):
    server = start_model_server()
    write_test_file(ECHO + "  - {ask: '{{ input.text }}!', on_error: continue, budget: {model_calls: 9}}\n")
    write_rows("a")
    assert (run_batch("--budget", "model_calls=1").code, read_answers()) == (1, ["failed"])
    assert (run_batch().code, read_answers(), pop_prompts(server)) == (0, ["a!"], ["a", "a!"])


def test_machine_budget_applies_per_row(start_model_server):
    start_model_server()
    write_test_file(
        ECHO + "  - {if: input.text != 'b', return: {text: once}}\n  - ask: more\nbudget: {model_calls: 1}\n"
    )
    write_rows(*"abc")
    assert (run_batch("--budget", "model_calls=50").code, read_answers()) == (1, ["once", "failed", "once"])


def test_no_row_starts_after_the_time_budget(start_model_server):
    server = start_model_server()
    write_rows("a")
    assert (run_batch("--budget", "time=0.000001").code, pop_prompts(server)) == (1, [])
    assert "budget limit time=" in read_results()[0]["error"]["message"]


def test_repeated_429_responses_do_not_fail_a_row(start_model_server):
    server = start_model_server(*[RATE_LIMITED] * 30, get_prompt)
    write_rows(*"abc")
    result = run_batch()
    assert (result.code, read_answers(), len(server.requests), result.err.count("HTTP 429")) == (0, [*"abc"], 33, 1)


def test_429_response_throttles_other_rows(start_model_server):
    slots = threading.Semaphore(2)

    def allow_two_concurrent_requests(request):
        if not slots.acquire(blocking=False):
            return make_error_response(429, "slow down", {"Retry-After": "0.1"})
        time.sleep(0.02)
        slots.release()
        return get_prompt(request)

    server = start_model_server(allow_two_concurrent_requests)
    write_rows(*range(40))
    assert (run_batch("--concurrency", 16).code, read_answers()) == (0, [str(number) for number in range(40)])
    assert len(server.requests) < 2 * 40


@pytest.mark.parametrize(
    ("response", "max_calls"),
    [
        (RATE_LIMITED, 30),
        (make_error_response(429, "pay up", code="insufficient_quota"), 1),
        (make_error_response(429, "later", {"Retry-After": "3600"}), 1),
        (make_error_response(429, "Request too large for gpt on tokens per min"), 4),
    ],
)
def test_permanent_429_response_is_an_error(response, max_calls):
    async def get_last_event(spec):
        providers = ProviderRouter(RetryPolicy(initial_delay=0))
        providers.enable_rate_limiting(0.2 if response is RATE_LIMITED else 600)
        async with aclosing(providers):
            return (await collect_events(providers, make_request(spec)))[-1]

    with ModelServer(response) as server:
        result = asyncio.run(get_last_event(server.make_spec()))
    assert not isinstance(result, Done)
    assert "HTTP 429" in result.message
    assert len(server.requests) <= max_calls


def test_fallback_takes_precedence_over_rate_limit_wait(start_model_server):
    start_model_server(lambda request: RATE_LIMITED if request.body["model"] == "test" else "spare")
    write_test_file(ECHO + "model: {name: 'openai:test', fallback: ['openai:spare']}\n")
    write_rows("a")
    assert (run_batch().code, read_answers()) == (0, ["spare"])


def test_concurrency_recovers_after_429_responses_stop(start_model_server):
    barrier = threading.Barrier(3)
    barrier_passed = threading.Event()

    def respond(request):
        with suppress(threading.BrokenBarrierError):
            if not barrier_passed.is_set():
                barrier.wait(0.1)
                barrier_passed.set()
        barrier.reset()
        return get_prompt(request)

    start_model_server(*[RATE_LIMITED] * 20, respond)
    write_rows(*range(40))
    assert (run_batch().code, barrier_passed.is_set()) == (0, True)


def test_concurrent_rows_exceed_the_budget_by_at_most_one_response(start_model_server):
    server = start_model_server()
    write_rows(*range(40))
    result = run_batch("--model", "openai:gpt-5-mini", "--concurrency", 40, "--budget", "cost=0.00003")
    assert (result.code, len(server.requests), read_answers().count("failed")) == (1, 3, 37)


def test_summary_has_the_usage_of_the_reported_rows_only(start_model_server):
    start_model_server()
    write_rows("a", "b")
    for mark in ("x", "y", "x"):
        assert " 30 tokens" in run_batch("-i", f"mark={mark}").err


def test_row_in_progress_makes_no_model_call_after_the_time_budget(start_model_server, advance_clock):
    server = start_model_server(lambda request: advance_clock(61) or "late")
    write_test_file(ECHO + "  - ask: more\n")
    write_rows("a")
    assert (run_batch("--budget", "time=1m").code, pop_prompts(server)) == (1, ["a"])
