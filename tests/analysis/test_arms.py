import pytest

from support.checking import assert_error, assert_no_diagnostics

HEADER = """
inputs: {size: integer, jobs: [{fields: {action: {enum: [read, stop]}}}]}
steps:
  - {id: r, ask: Go, returns: {action: {enum: [read, stop]}, tone?: {enum: [dry]}}}
"""
MATCH_READ_ONLY = "match: steps.r.action, when: {read: {ask: Hi}}"


@pytest.mark.parametrize(
    ("step", "code", "expected_text"),
    [
        ("{match: §steps.r.action, when: {read: {ask: Hi}}}", "missing-arm", "`stop`"),
        ("{match: steps.r.action, when: {read: {ask: Hi}, §stpo: {ask: Hi}}}", "impossible-arm", "`stop`"),
        ("{match: input.size, when: {§'1': {ask: Hi}}}", "impossible-arm", "an integer"),
        ("{ask: Hi, on_error: {match: error.kind, when: {§tol: {ask: Hi}}}}", "impossible-arm", "`tool`"),
        (
            "{while: 'true', do: {match: §steps.r.action, when: {stop: {return: 1}}}}",
            "missing-arm",
            "`read`",
        ),
    ],
)
def test_missing_or_impossible_arm_is_an_error(step, code, expected_text):
    assert_error(f"{HEADER}  - {step}", code, expected_text)


@pytest.mark.parametrize(
    "steps",
    [
        "{match: steps.r.tone, when: {dry: {ask: Hi}}}",
        "{match: steps.r.tone, when: {dry: {ask: Hi}, null: {ask: Hi}}}",
        "{match: steps.r.tone | default('none'), when: {dry: {ask: Hi}, none: {ask: Hi}}}",
        "{ask: Hi, on_error: {match: error.kind, when: {tool: {ask: Hi}}}}",
        f"{{if: steps.r.action != 'stop', {MATCH_READ_ONLY}}}",
        f"{{let: {{go: \"{{{{ steps.r.action == 'read' }}}}\"}}, do: {{if: go, {MATCH_READ_ONLY}}}}}",
        f"{{if: steps.r.action == 'stop', return: 1}}\n  - {{{MATCH_READ_ONLY}}}",
        "{for_each: \"input.jobs | rejectattr('action', 'eq', 'stop')\", "
        "do: {match: item.action, when: {read: {ask: Hi}}}}",
    ],
)
def test_exhaustive_or_narrowed_match_has_no_diagnostics(steps):
    assert_no_diagnostics(f"{HEADER}  - {steps}")
