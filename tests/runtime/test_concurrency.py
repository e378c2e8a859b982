"""Concurrent branches. They synchronize with each other, not with the clock, so every order here is deterministic."""

import asyncio

import pytest

from engine.runtime.concurrency import run_concurrently
from support.run_cases import ExpectedError, assert_run_result, parametrize_cases


@parametrize_cases(
    {
        "outputs are in input order regardless of completion order": (
            """
            - for_each: "[1, 2, 3]"
              concurrency: 3
              do: {call: @note, with: {value: "{{ item }}", after: "{{ item + 1 if item < 3 else null }}"}}
            """,
            [{"value": 1}, {"value": 2}, {"value": 3}],
            [3, 2, 1],
        ),
        "concurrency limits the running items": (
            "- {for_each: range(5), concurrency: 2, timeout: 0.05, do: {call: @hang}}",
            ExpectedError("timeout"),
            ["hanging", "hanging", "cancelled", "cancelled"],
        ),
        "slow item blocks only its own worker": (
            """
            - for_each: "[1, 2, 3]"
              concurrency: 2
              do: {call: @note, with: {value: "{{ item }}", after: "{{ 3 if item == 1 else null }}"}}
            - compute: done
            """,
            "done",
            [2, 3, 1],
        ),
        "each item has its own steps": (
            """
            - for_each: "[1, 2]"
              concurrency: 2
              do:
                - {id: mine, compute: "{{ item }}"}
                - {call: @note, with: {value: "{{ item }}", after: "{{ 3 - item if item == 1 else null }}"}}
                - compute: "{{ steps.mine }}"
            """,
            [1, 2],
        ),
        "error cancels running items and starts no others": (
            """
            - for_each: range(5)
              concurrency: 2
              do: {match: item, when: {1: {fail: stop}}, otherwise: {call: @hang}}
            """,
            ExpectedError("failed", "stop"),
            ["hanging", "cancelled"],
        ),
        "caught error affects only its item": (
            """
            - for_each: "[1, 0, 2]"
              concurrency: 3
              do: {compute: "{{ 2 // item }}", on_error: {compute: "{{ error.kind }}"}}
            """,
            [2, "expression", 1],
        ),
    }
)
def test_concurrent_for_each(case):
    assert_run_result(*case)


@parametrize_cases(
    {
        "outputs by id, in source order": (
            """
            - parallel:
                - {id: slow, call: @note, with: {value: 1, after: 2}}
                - {id: quick, call: @note, with: {value: 2}}
                - {id: skipped, if: 1 > 2, compute: 3}
            """,
            {"slow": {"value": 1}, "quick": {"value": 2}, "skipped": None},
            [2, 1],
        ),
        "branches read earlier steps and later steps read branch steps": (
            """
            - {id: base, compute: 1}
            - parallel:
                - {id: a, compute: "{{ steps.base + 1 }}"}
                - {id: b, do: {id: deep, compute: "{{ steps.base + 2 }}"}}
            - compute: "{{ [steps.a, steps.b, steps.deep] }}"
            """,
            [2, 3, 3],
        ),
        "sibling branches end before on_error runs": (
            """
            - parallel:
                - {id: a, call: @hang, on_error: continue}
                - {id: b, fail: stop}
              on_error: {call: @note, with: {value: "{{ error.step }}"}}
            """,
            {"value": "b"},
            ["hanging", "cancelled", "b"],
        ),
        "earliest error is raised": (
            """
            - parallel:
                - {id: a, do: [{call: @note, with: {value: 1, after: 2}}, {fail: late}]}
                - {id: b, do: [{call: @note, with: {value: 2}}, {fail: early}]}
            """,
            ExpectedError("failed", "early"),
            [2],
        ),
        "cancellation propagates to nested branches": (
            """
            - parallel:
                - {id: a, for_each: range(2), concurrency: 2, do: {call: @hang}}
                - {id: b, do: [{call: @note, with: {value: 1, after: hanging}}, {fail: stop}]}
            """,
            ExpectedError("failed"),
            ["hanging", "hanging", 1, "cancelled", "cancelled"],
        ),
    }
)
def test_parallel(case):
    assert_run_result(*case)


@pytest.mark.parametrize("error_type", [BaseException, asyncio.CancelledError])
def test_base_exception_in_branch_is_raised(error_type):
    async def run_branch(index):
        if index == 1:
            raise error_type

    with pytest.raises(error_type):
        asyncio.run(run_concurrently(run_branch, 4, 2))
