"""`on_error`, `retry`, `timeout` and `ensure`, and the order in which they apply."""

import pytest

from engine.runtime.effects import Sleep
from engine.runtime.live_handler import LiveHandler
from support.machines import FakeModel
from support.run_cases import ExpectedError, assert_run_result, parametrize_cases


@parametrize_cases(
    {
        "continue outputs the error": (
            "- {id: a, fail: oops, on_error: continue}",
            {"error": {"kind": "failed", "message": "oops", "step": "a"}},
        ),
        "continue makes every other field null": (
            """
            - {id: a, call: std/read_file, with: {path: nowhere}, on_error: continue}
            - compute: "{{ [steps.a.content, steps.a.error.kind] }}"
            """,
            [None, "tool"],
        ),
        "handler body replaces the output": (
            "- {id: a, fail: oops, on_error: {compute: 'saw {{ error.message }}'}}\n- compute: '{{ steps.a }}'",
            "saw oops",
        ),
        "catch selects error kinds": ("- {fail: oops, catch: [tool, failed], on_error: {compute: 1}}", 1),
        "other kinds propagate unchanged": (
            "- {call: std/read_file, with: {path: nowhere}, catch: permission, on_error: continue}",
            ExpectedError("tool", "nowhere"),
        ),
        "handler body does not run after success": ("- {compute: 1, on_error: {fail: never}}", 1),
        "the innermost step is named": (
            "- {id: outer, do: {id: inner, fail: oops}, on_error: {compute: '{{ error.step }}'}}",
            "inner",
        ),
        "handler error propagates": (
            "- {fail: first, on_error: {fail: second}}",
            ExpectedError("failed", "second"),
        ),
        "innermost handler catches the error": ("- {do: {fail: x, on_error: {compute: 1}}, on_error: {compute: 2}}", 1),
        "error in if is not caught": ("- {if: 1 // 0, compute: 1, on_error: continue}", ExpectedError("expression")),
        "error in let is not caught": (
            "- {let: {x: '{{ 1 // 0 }}'}, compute: 1, on_error: continue}",
            ExpectedError("expression"),
        ),
        "handler reads let bindings": ("- {let: {x: 1}, fail: oops, on_error: {compute: '{{ x }}'}}", 1),
        "tool error includes the output": (
            """
            permissions: {shell: allow}
            steps:
              - call: std/shell
                with: {command: "echo half; exit 3"}
                on_error: {compute: "{{ [error.kind, error.output.stdout, error.output.exit_code] }}"}
            """,
            ["tool", "half\n", 3],
        ),
    }
)
def test_on_error(case):
    assert_run_result(*case)


@parametrize_cases(
    {
        "retries until success": ("- {call: @flaky, with: {failures: 2}, retry: 5}", {"attempt": 3}, ["try"] * 3),
        "count includes the first attempt": (
            "- {call: @flaky, with: {failures: 9}, retry: 3}",
            ExpectedError("tool", "attempt 3"),
            ["try"] * 3,
        ),
        "inside on_error": (
            "- {call: @flaky, with: {failures: 9}, retry: 2, on_error: {call: @note, with: {value: caught}}}",
            {"value": "caught"},
            ["try", "try", "caught"],
        ),
        "outside ensure": (
            "- {call: @flaky, with: {failures: 0}, idempotent: true, retry: 3, ensure: [{that: output.attempt > 1}]}",
            {"attempt": 2},
        ),
        "outside timeout": (
            "- {call: @hang, idempotent: true, retry: 2, timeout: 0.02}",
            ExpectedError("timeout"),
            ["hanging", "cancelled"] * 2,
        ),
        "step outputs of a failed attempt are discarded": (
            """
            - retry: 2
              do:
                - {id: try, call: @flaky, with: {failures: 0}, idempotent: true}
                - match: steps.try.attempt
                  when: {1: [{id: stale, compute: {x: 1}}, {call: @flaky, with: {failures: 9}}]}
                  otherwise: {compute: 0}
            - compute: "{{ steps.stale.x }}"
            """,
            None,
        ),
    }
)
def test_retry(case):
    assert_run_result(*case)


@pytest.mark.parametrize(
    ("kind", "step", "attempts"),
    [
        ("model", "{ask: hi, returns: {n: integer}}", 2),
        ("tool", "{call: std/calculate, with: {expression: x}}", 2),
        ("output", "{compute: 1, ensure: [{that: output > 1}]}", 2),
        ("failed", "{fail: oops}", 1),
        ("expression", "{compute: '{{ 1 // 0 }}'}", 1),
        ("input", "{call: std/read_file, with: {path: '{{ steps.mark.value }}'}}", 1),
        ("permission", "{call: std/read_file, with: {path: ../outside}}", 1),
        ("limit", "{states: {a: {next: [{if: 1 < 2, to: a}, {to: b}]}, b: {}}}", 1),
        ("budget", "{do: [{compute: 1}, {compute: 2}], budget: {steps: 1}}", 1),
    ],
)
def test_only_retryable_error_kinds_are_retried(kind, step, attempts):
    machine = f"- {{retry: 2, do: [{{id: mark, call: @note, with: {{value: 1}}, idempotent: true}}, {step}]}}"
    assert_run_result(machine, ExpectedError(kind), [1] * attempts, model=FakeModel(*["no"] * 6))


def test_retry_delay_backs_off_and_is_omitted_after_last_attempt(monkeypatch):
    delays = []
    handle_effect = LiveHandler.handle_effect

    async def record_sleep(handler, effect):
        return delays.append(effect.seconds) if isinstance(effect, Sleep) else await handle_effect(handler, effect)

    monkeypatch.setattr(LiveHandler, "handle_effect", record_sleep)
    assert_run_result(
        "- {call: @flaky, with: {failures: 9}, retry: {attempts: 4, delay: 2s, backoff: 3}}", ExpectedError("tool")
    )
    assert delays == [2, 6, 18]


@parametrize_cases(
    {
        "not exceeded": ("- {for_each: [1], do: {compute: 1}, timeout: 5m}", [1]),
        "cancels the step": (
            "- {id: a, call: @hang, timeout: 0.02}",
            ExpectedError("timeout", "", "a"),
            ["hanging", "cancelled"],
        ),
        "can be caught": ("- {call: @hang, timeout: 0.02, on_error: {compute: '{{ error.kind }}'}}", "timeout"),
        "cannot be caught by an inner step": (
            "- {timeout: 0.02, do: {call: @hang, on_error: continue}}",
            ExpectedError("timeout"),
        ),
        "interrupts a loop with no effects": (
            "- {timeout: 0.02, for_each: range(900), do: {for_each: range(900), do: {compute: 1}}}",
            ExpectedError("timeout"),
        ),
    }
)
def test_timeout(case):
    assert_run_result(*case)


@parametrize_cases(
    {
        "returns a valid output": ("- {compute: 2, ensure: [{that: output > 1}]}", 2),
        "reports every reason": (
            """
            - compute: 2
              ensure:
                - {that: output > 5, else: "{{ output }} is small"}
                - {that: output > 0, else: negative}
                - {that: output is odd}
            """,
            ExpectedError("output", "2 is small; `output is odd` does not hold"),
        ),
        "for_each checks every item": (
            "- {compute: [1, 5, 7], ensure: {for_each: output, that: item < 3, else: '{{ item }} is large'}}",
            ExpectedError("output", "5 is large; 7 is large"),
        ),
        "default message names the failing item": (
            "- {compute: [5], ensure: {for_each: output, that: item < 3}}",
            ExpectedError("output", "for 5"),
        ),
        "complete sentences are joined without semicolons": (
            '- {compute: [5, 7], ensure: {for_each: output, that: item < 3, else: "Not {{ item }}.\\n"}}',
            ExpectedError("output", "Not 5. Not 7."),
        ),
        "for_each accepts an empty array": ("- {compute: [], ensure: {for_each: output, that: item < 3}}", []),
        "does not apply to a skipped step": ("- {if: 1 > 2, compute: 1, ensure: [{that: output > 5}]}", None),
        "does not apply to a handler's output": (
            "- {compute: 1, ensure: [{that: output > 5}], on_error: {compute: 2}}",
            2,
        ),
    }
)
def test_ensure(case):
    assert_run_result(*case)
