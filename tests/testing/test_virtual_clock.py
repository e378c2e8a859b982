import pytest

from support.commands import run_cli
from support.machines import write_test_file

SIGNAL_STEP = "{id: go, wait: {signal: go}, returns: {n: integer}, timeout: 1d}"


def run_tests(steps, case=None, *options):
    verifies = f"\nverifies: [{{test: case, {case}}}]" if case else ""
    return run_cli("test", write_test_file(f"steps: [{steps}]{verifies}"), *options)


@pytest.mark.parametrize(
    ("steps", "case"),
    [
        (SIGNAL_STEP, "assuming: {go: {n: 1}}, expect: {n: 1}"),
        (SIGNAL_STEP, "assuming: {go: {$timeout: true}}, expect_error: {kind: timeout}"),
        ("{wait: {signal: go}}", "assuming: {go: {n: 1}}, expect: {n: 1}"),
        ("{do: [{wait: 7d}, {compute: {n: 1}}], budget: {time: 1m}}", "expect: {n: 1}"),
        ("{wait: 7d, timeout: 1d}", "expect_error: {kind: timeout}"),
        (
            "{id: now, call: std/clock, approve: {timeout: 1h}, retry: 2}",
            "assuming: {now: [{$timeout: true}, {unix: 5, iso: '2027-01-01T00:00:00Z'}]}, expect: {unix: 5}",
        ),
    ],
)
def test_case_passes_on_the_virtual_clock(steps, case):
    result = run_tests(steps, case)
    assert result.code == 0, result


@pytest.mark.parametrize(
    ("steps", "stubs", "expected"),
    [
        ("{id: go, ask_person: Go?}", "go: {$error: {kind: timeout}}", "the step has no `timeout`"),
        ("{id: go, wait: {signal: go}}", "go: {$timeout: true}", "the step has no `timeout`"),
        ("{id: go, call: std/clock, approve: true}", "go: {$timeout: true}", "cannot expire this way"),
        (SIGNAL_STEP, "go: {$error: broken}", "can only time out"),
        (SIGNAL_STEP, "go: {n: 1, extra: 2}", 'the field "extra" is unknown'),
        (SIGNAL_STEP, "", "add `go` to `assuming`"),
    ],
)
def test_case_fails_on_a_path_that_no_real_run_takes(steps, stubs, expected):
    result = run_tests(steps, f"assuming: {{{stubs}}}, expect_error: {{kind: timeout}}")
    assert result.code == 1
    assert expected in result.out


def test_coverage_requires_the_deadline_to_pass():
    assert "the `timeout` of step `go`" in run_tests(SIGNAL_STEP, "assuming: {go: 1}, expect: {n: 1}", "--coverage").out


def test_fuzzing_tries_both_orders():
    steps = """
      {id: go, wait: {signal: go}, returns: {n: integer}, timeout: 1d,
       on_error: {id: late, compute: "{{ [][0] + 1 }}"}},
      {id: early, compute: "{{ 1 / steps.go.n }}"}"""
    output = run_tests(steps, None, "--fuzz").out
    assert "step `late`" in output
    assert "step `early`" in output


def test_graph_shows_waits_and_deadlines():
    path = write_test_file(f"steps: [{SIGNAL_STEP}, {{wait: 7d}}, {{call: std/clock, approve: {{timeout: 1h}}}}]")
    graph = run_cli("graph", path).out
    assert all(label in graph for label in ("wait for signal go", "timeout 1d", "wait 7d", "approve within 1h"))
