"""Table-driven tests of small machines, and tools that record an execution trace."""

import asyncio
from collections import defaultdict
from contextvars import ContextVar
from textwrap import dedent
from typing import Any, NamedTuple

import pytest

import engine
from engine.language.values import to_json
from support.machines import load_test_machine

_trace = ContextVar("trace")
_signals = ContextVar("signals")


class ExpectedError(NamedTuple):
    kind: str
    message_part: str = ""
    step: Any = ...


def parametrize_cases(cases):
    """Parametrize a test with one `case` per value of the mapping `cases`, using its key as the test ID."""
    return pytest.mark.parametrize("case", cases.values(), ids=cases.keys())


def assert_run_result(source, expected, trace=None, **options):
    """Run `source` and assert that its output, or its error, matches `expected`.

    `source` is a machine or a bare list of steps, in which `@name` refers to a tool of this module.
    If `trace` is given, it must equal the values that those tools recorded.
    """
    source = dedent(source).strip().replace("@", "support.run_cases:")
    machine = load_test_machine(f"steps:\n{source}" if source.startswith("-") else source)
    _trace.set(actual_trace := [])
    _signals.set(defaultdict(asyncio.Event))

    def run_machine():
        # The order of a trace is deterministic only if the tools share the run's event loop.
        return machine.run(**options) if trace is None else asyncio.run(machine.arun(**options))

    if isinstance(expected, ExpectedError):
        with pytest.raises(engine.EngineError) as exc_info:
            run_machine()
        error = exc_info.value
        assert error.kind == expected.kind, error
        assert expected.message_part in error.message
        assert expected.step in (..., error.step)
    else:
        assert to_json(run_machine().output) == to_json(expected)  # in Python, true == 1
    assert trace is None or actual_trace == trace


class FakeUser:
    """Responds to approval requests with `decisions` in order, and records the requests."""

    def __init__(self, *decisions):
        self.decisions = list(decisions)
        self.requests = []

    async def approve(self, tool, arguments):
        self.requests.append((tool, arguments))
        return self.decisions.pop(0)


async def note(value: Any, after: Any = None):
    """Append `value` to the trace, after waiting for `after` to appear in it."""
    if after is not None:
        async with asyncio.timeout(30):
            await _signals.get()[after].wait()
    _trace.get().append(value)
    _signals.get()[value].set()
    return {"value": value}


async def flaky(failures: int):
    """Raise `OSError` in the first `failures` calls."""
    attempt = _trace.get().count("try") + 1
    await note("try")
    if attempt <= failures:
        raise OSError(f"attempt {attempt}")
    return {"attempt": attempt}


async def hang():
    try:
        await note("hanging")
        await asyncio.sleep(30)
    except asyncio.CancelledError:
        await note("cancelled")
        raise
