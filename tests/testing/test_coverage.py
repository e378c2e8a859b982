"""The coverage points and the report of `--coverage`."""

import re

import pytest

from support.commands import run_cli
from support.machines import write_test_file

MACHINE = """\
machine: desk
inputs: {kind: string, iterations: {type: integer, default: 0}}
steps:
  - id: route
    match: input.kind
    on_error: continue
    when:
      quiet: {compute: 1, if: input.iterations > 5}
      loud: {fail: too loud}
    otherwise: {compute: 3}
  - id: count
    while: loop.n < input.iterations
    accumulate: {n: 0}
    do: {return: {early: true}, if: loop.n >= 0}
  - id: review
    states:
      first:
        next:
          - {if: input.kind == 'quiet', to: kept}
          - {if: input.kind == 'loud', to: kept}
          - to: dropped
      kept: {}
      dropped: {}
verifies:
"""
CASES = {
    "quiet": "{test: quiet, given: {kind: quiet}, expect: {state: kept}}",
    "loud": "{test: loud, given: {kind: loud}, expect: {state: kept}}",
    "other": "{test: other, given: {kind: other}, expect: {state: dropped}}",
    "early": "{test: early, given: {kind: quiet, iterations: 9}, expect: {early: true}}",
}


def run_with_coverage(*names, options=("--coverage",)):
    return run_cli("test", write_test_file(MACHINE + "".join(f"  - {CASES[name]}\n" for name in names)), *options)


def parse_missed_points(result):
    return [
        (int(line), description)
        for line, description in re.findall(r"\.yaml:(\d+):\d+: no test reaches (.*)", result.out)
    ]


def test_missed_points_are_listed_by_line():
    result = run_with_coverage("quiet")
    assert result.code == 0
    assert parse_missed_points(result) == [
        (4, "the `on_error` of step `route`"),
        (4, "the `otherwise` of step `route`"),
        (8, "the `compute` step"),  # its arm was taken, but its `if` was never true
        (9, 'the arm "loud"'),
        (9, "the `fail` step"),
        (10, "the `compute` step"),
        (14, "the `return` step"),
        (20, "the transition from `first` to `kept`"),
        (21, "the transition from `first` to `dropped`"),
        (23, "the exit by state `dropped`"),
    ]
    assert "41%  7 of 17  case.yaml" in result.out


def test_return_from_loop_does_not_cover_loop_exit():
    assert (12, "the exit of step `count`") in parse_missed_points(run_with_coverage("early"))


def test_coverage_accumulates_across_tests():
    result = run_with_coverage(*CASES, options=("--min-coverage", "100"))
    assert (result.code, parse_missed_points(result)) == (0, [])
    assert "100%  17 of 17" in result.out


@pytest.mark.parametrize(("min_percent", "code"), [("41", 0), ("41.2%", 1), ("101", 2), ("nan", 2), ("most", 2)])
def test_min_coverage_sets_exit_code(min_percent, code):
    assert run_with_coverage("quiet", options=("--min-coverage", min_percent)).code == code


def test_infinite_loop_and_alias_add_no_coverage_points():
    text = "steps: [&one {compute: 1}, *one, {while: true, do: {return: 2}}]\nverifies: [{test: it, expect: 2}]"
    assert "100%  3 of 3" in run_cli("test", write_test_file(text), "--coverage").out


def test_failing_final_state_can_be_covered():
    text = "steps: [states: {stuck: {do: {fail: no luck}}}]\nverifies: [{test: it, expect_error: {kind: failed}}]"
    assert "100%  3 of 3" in run_cli("test", write_test_file(text), "--coverage").out


def test_called_machine_is_covered_by_caller_and_untested_machine_is_listed():
    write_test_file("steps: [{compute: {a: 1}}]", "inner.yaml")
    write_test_file("steps: [{compute: {a: 1}}]", "untested.yaml")
    write_test_file("steps: [{call: ./inner.yaml}]\nverifies: [{test: it, expect: {a: 1}}]")
    out = run_cli("test", "--coverage").out
    assert re.findall(r"(\d+)%  \d of \d  (.*)", out) == [
        ("100", "case.yaml"),
        ("100", "inner.yaml"),
        ("0", "untested.yaml"),
        ("66", "total"),
    ]
