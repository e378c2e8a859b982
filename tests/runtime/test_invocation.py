"""Called machines, permissions and approvals."""

from pathlib import Path

import pytest

from support.machines import FakeModel, write_test_file
from support.run_cases import ExpectedError, FakeUser, assert_run_result, parametrize_cases

WRITE_STEP = "{call: std/write_file, with: {path: out/a.txt, content: x}}"
WRITE_OUTPUT = {"path": "out/a.txt", "bytes": 1}
PERMISSION_ERROR = ExpectedError("permission")


@parametrize_cases(
    {
        "inputs get defaults and outputs are pruned": ("- {call: ./lib/half.yaml, with: {n: 8}}", {"part": 4}),
        "return ends only the called machine": ("- {call: ./lib/half.yaml, with: {n: 8}}\n- compute: after", "after"),
        "invalid arguments": (
            """
            - {id: a, call: @note, with: {value: x}}
            - {id: b, call: ./lib/half.yaml, with: {n: "{{ steps.a.value }}"}}
            """,
            ExpectedError("input", "`n` must be integer", "b"),
        ),
        "error keeps its kind and gets a qualified step label": (
            "- {id: outer, call: ./lib/half.yaml, with: {n: 8, by: 0}}",
            ExpectedError("expression", "", "outer.divide"),
        ),
        "step ids do not collide": (
            "- {id: divide, compute: mine}\n- {call: ./lib/half.yaml, with: {n: 8}}\n- compute: '{{ steps.divide }}'",
            "mine",
        ),
    }
)
def test_machine_call(case):
    source = """
        inputs: {n: integer, by: {type: integer, default: 2}}
        outputs: {part: integer}
        steps: [{id: divide, return: {part: "{{ input.n // input.by }}", extra: 1}}]
    """
    write_test_file(source, "lib/half.yaml")
    assert_run_result(*case)


@pytest.mark.parametrize(("depth", "expected"), [(32, {"bottom": True}), (33, ExpectedError("limit", "32 nested"))])
def test_recursion_is_allowed_up_to_call_depth_limit(depth, expected):
    machine = """
        inputs: {n: integer}
        steps:
          - {if: input.n == 0, return: {bottom: true}}
          - {call: ./case.yaml, with: {n: "{{ input.n - 1 }}"}}
    """
    assert_run_result(machine, expected, inputs={"n": depth})


@pytest.mark.parametrize(
    ("model_keys", "step", "name"),
    [
        ("", "", "openai:caller"),
        ("model: openai:own", "", "openai:own"),
        ("model: {temperature: 0}", "", "openai:caller"),
        ("", ", model: strong", "openai:strong"),
        ("models: {strong: openai:mine}", ", model: strong", "openai:mine"),
    ],
)
def test_called_machine_inherits_models(model_keys, step, name):
    write_test_file(f"{model_keys}\nsteps: [{{ask: hi{step}}}]", "inner.yaml")
    machine = "model: openai:caller\nmodels: {strong: openai:strong}\nsteps: [{call: ./inner.yaml}]"
    assert_run_result(machine, {"text": "ok"}, model=(model := FakeModel("ok")))
    assert model.requests[0].model.name == name


@pytest.mark.parametrize(
    ("outer", "inner", "allow", "decisions", "expected"),
    [
        (None, None, [], [True], WRITE_OUTPUT),
        (None, None, [], [False], PERMISSION_ERROR),
        (None, None, ["write"], [], WRITE_OUTPUT),
        (None, None, ["shell"], [False], PERMISSION_ERROR),
        ("allow", None, [], [], WRITE_OUTPUT),
        ("deny", None, ["write"], [], PERMISSION_ERROR),
        ("['out/**']", None, [], [], WRITE_OUTPUT),
        ("['docs/**']", None, ["write"], [], PERMISSION_ERROR),
        ("allow", "deny", [], [], PERMISSION_ERROR),
        ("allow", "ask", [], [True], WRITE_OUTPUT),
        ("allow", "['docs/**']", [], [], PERMISSION_ERROR),
        ("deny", "allow", [], [], PERMISSION_ERROR),
        ("ask", "allow", [], [False], PERMISSION_ERROR),
        ("ask", "['docs/**']", [], [], PERMISSION_ERROR),
        ("['docs/**']", "allow", [], [], PERMISSION_ERROR),
        ("['out/**']", "['**/*.txt']", [], [], WRITE_OUTPUT),
    ],
)
def test_called_machine_can_only_restrict_permissions(outer, inner, allow, decisions, expected):
    outer, inner = (f"permissions: {{write: {rule}}}\n" if rule else "" for rule in (outer, inner))
    write_test_file(f"{inner}steps: [{WRITE_STEP}]", "inner.yaml")
    assert_run_result(
        f"{outer}steps: [{{call: ./inner.yaml}}]", expected, person=(user := FakeUser(*decisions)), allow=allow
    )
    assert len(user.requests) == len(decisions)
    assert Path("out/a.txt").exists() == (expected is WRITE_OUTPUT)


def test_permission_restriction_ends_with_call():
    write_test_file("permissions: {write: deny}\nsteps: [{compute: 1}]", "inner.yaml")
    assert_run_result(f"permissions: {{write: allow}}\nsteps: [{{call: ./inner.yaml}}, {WRITE_STEP}]", WRITE_OUTPUT)


@pytest.mark.parametrize(
    ("step", "prompted_tools"),
    [
        ("call: std/list_dir", []),
        ("call: std/calculate, with: {expression: '1'}", []),
        ("call: @note, with: {value: 1}", []),
        ("call: std/shell, with: {command: 'true'}", ["shell"]),
        ("call: std/http, with: {url: 'https://example.invalid'}", ["http"]),
        ("call: std/list_dir, approve: true", ["list_dir"]),
        ("call: @note, with: {value: 1}, approve: true", ["note"]),
        ("call: ./inner.yaml, approve: true", ["inner"]),
    ],
)
def test_default_approval_requirements(step, prompted_tools):
    write_test_file("steps: [{compute: 1}]", "inner.yaml")
    assert_run_result(
        f"- {{{step}}}\n- compute: ran", PERMISSION_ERROR if prompted_tools else "ran", person=(user := FakeUser(False))
    )
    assert [tool for tool, _ in user.requests] == prompted_tools


def test_approval_applies_to_one_call():
    assert_run_result(f"- {WRITE_STEP}\n- {WRITE_STEP}", PERMISSION_ERROR, person=(user := FakeUser(True, False)))
    assert [arguments["path"] for _, arguments in user.requests] == ["out/a.txt"] * 2


def test_allow_option_does_not_override_approve_key():
    assert_run_result(
        f"- {WRITE_STEP[:-1]}, approve: true}}", PERMISSION_ERROR, person=FakeUser(False), allow=["write"]
    )


@pytest.mark.parametrize("path", ["case.yaml", "inner.yaml", "tools.py", "prompt.md"])
def test_run_cannot_overwrite_its_source_files(path):
    write_test_file("def f(): ...", "tools.py")
    write_test_file("text", "prompt.md")
    write_test_file("""steps: [{call: "./tools.py:f"}, {compute: "{% include 'prompt.md' %}"}]""", "inner.yaml")
    machine = f"- call: ./inner.yaml\n- {{call: std/write_file, with: {{path: {path}, content: x}}}}"
    assert_run_result(machine, PERMISSION_ERROR, allow=["write"])
