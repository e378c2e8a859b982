"""The rules of `verifies`, each with a passing case and a failing case."""

from pathlib import Path
from textwrap import dedent

import pytest

from support.commands import run_cli
from support.machines import write_test_file
from support.model_server import ModelServer

ECHO = "inputs: {value: any}\nsteps: [{compute: {value: '{{ input.value }}', other: 1}}]"
SCORER = "steps: [{id: judge, system: Be fair., ask: Rate it., returns: {score: integer}}]"
ASK_TWICE = "steps: [{for_each: '[1, 2]', do: {id: say, ask: 'Say {{ item }}'}}, {compute: {done: true}}]"
SHELL = "steps: [{id: sh, call: std/shell, with: {command: [echo, hi]}}]"
CAUGHT = "steps: [{id: sh, call: std/shell, with: {command: [echo, hi]}, on_error: {compute: {caught: true}}}]"
FAILS = "steps: [{id: stop, fail: out of stock}]"
ENSURED = "steps: [{id: judge, ask: Hi, returns: {score: integer}, ensure: [{that: output.score > 0, else: too low}]}]"
COPY = """
steps:
  - {id: old, call: std/read_file, with: {path: a/in.txt}}
  - {call: std/write_file, with: {path: out.txt, content: '{{ steps.old.content }}!'}}
"""
OUTER = "steps: [{id: outer, call: ./inner.yaml}]"
SLEEP_STEP = "{call: std/sleep, with: {seconds: 600}}"


def run_case(machine, case, *options):
    write_test_file(SCORER, "inner.yaml")
    return run_cli("test", write_test_file(f"{dedent(machine)}\nverifies:\n  - {{test: it, {case}}}\n"), *options)


PASSING = {
    "other fields are ignored": (ECHO, "given: {value: [1]}, expect: {value: [1]}"),
    "a non-object result": ("steps: [{compute: [1, 2]}]", "expect: [1, 2]"),
    "assert reads input and output": (ECHO, "given: {value: 2}, assert: [input.value == output.value]"),
    "an expected error": (FAILS, "expect_error: {kind: failed, step: stop, message: of st}"),
    "an input error can be expected": (ECHO, "expect_error: {kind: input}"),
    "a mapping stubs every call": (ASK_TWICE, "assuming: {say: {text: a}}, assert: ['calls.say | length == 2']"),
    "a list stubs one call per item": (
        ASK_TWICE,
        "assuming: {say: [{text: a}, {text: b}]}, assert: ['calls.say[1].output.text == \"b\"']",
    ),
    "calls record the request": (
        "models: {strong: 'openai:big'}\nsteps: [{id: q, model: strong, system: S, ask: P}]",
        'assuming: {q: {text: a}}, assert: [\'[calls.q[0].prompt, calls.q[0].system] == ["P", "S"]\','
        " 'calls.q[0].model == \"openai:big\"']",
    ),
    "calls are empty when nothing was called": (
        "inputs: {go: boolean}\nsteps: [{id: q, if: input.go, ask: Hi}]",
        "given: {go: false}, assert: ['calls.q == []']",
    ),
    "a tool is stubbed by name, with omitted outputs filled in": (
        SHELL,
        "assuming: {shell: {stdout: x}}, expect: {stdout: x, stderr: '', exit_code: 0},"
        " assert: ['calls.sh == calls.shell', 'calls.sh[0].with.command[0] == \"echo\"']",
    ),
    "a stubbed exit code fails the call": (SHELL, "assuming: {sh: {exit_code: 1}}, expect_error: {kind: tool}"),
    "a real tool runs": (SHELL, 'real: [sh], expect: {stdout: "hi\\n"}'),
    "file tools are real, and approved": (COPY, 'files: {a/in.txt: é}, assert: [\'files["out.txt"] == "é!"\']'),
    "permissions apply": (
        f"permissions: {{write: deny}}{COPY}",
        "files: {a/in.txt: x}, expect_error: {kind: permission}",
    ),
    "calculate is real": ("steps: [{call: std/calculate, with: {expression: 6*7}}]", "expect: {result: 42}"),
    "secrets are dummies": (
        "secrets: [NEVER_SET]\nsteps: [{id: sh, call: std/shell, with: {command: [echo, '{{ secrets.NEVER_SET }}']}}]",
        "assuming: {sh: {}}, assert: ['\"dummy\" in calls.sh[0].with.command[1]']",
    ),
    "$error is a model error": (
        SCORER,
        "assuming: {judge: {$error: down}}, expect_error: {kind: model, message: down}",
    ),
    "$error is a tool error": (SHELL, "assuming: {sh: {$error: down}}, expect_error: {kind: tool}"),
    "$error with a kind": (SHELL, "assuming: {sh: {$error: {kind: timeout}}}, expect_error: {kind: timeout}"),
    "$text is parsed": (SCORER, "assuming: {judge: {$text: '{\"score\": 3}'}}, expect: {score: 3}"),
    "a repair consumes a response": (SCORER, "assuming: {judge: [{$text: eh}, {score: 3}]}, expect: {score: 3}"),
    "repair attempts are limited": (
        SCORER,
        "assuming: {judge: {$text: eh}}, expect_error: {kind: model}, assert: ['calls.judge | length == 3']",
    ),
    "a false ensure is repaired": (
        ENSURED,
        "assuming: {judge: [{score: 0}, {score: 1}]}, assert: ['\"too low\" in calls.judge[1].prompt']",
    ),
    "$usage counts against the budget": (
        f"budget: {{tokens: 10}}\n{ASK_TWICE}",
        "assuming: {say: {text: a, $usage: {tokens: 10}}}, expect_error: {kind: budget}",
    ),
    "a session checks its last run, and its runs share stubs": (
        SCORER,
        "given: [{}, {}], assuming: {judge: [{score: 1}, {score: 2}]}, expect: {score: 2}",
    ),
    "branches run in source order": (
        "steps: [{for_each: '[9, 0]', concurrency: 2, do: [{call: std/sleep, with: {seconds: '{{ item }}'}},"
        " {id: say, ask: '{{ item }}!'}]}]",
        "assuming: {say: [{text: a}, {text: b}]}, expect: [{text: a}, {text: b}]",
    ),
    "outer.inner": (
        OUTER,
        "assuming: {outer.judge: {score: 4}}, expect: {score: 4}, assert: ['calls[\"outer.judge\"] | length == 1']",
    ),
    "an error in outer.inner": (OUTER, "assuming: {outer.judge: {$error: x}}, expect_error: {step: outer.judge}"),
    "a called machine is stubbed as a unit": (OUTER, "assuming: {outer: {score: 5}}, expect: {score: 5}"),
    "retry delays use the virtual clock": (
        "steps: [{id: q, ask: Hi, retry: {attempts: 2, delay: 2h}}]",
        "assuming: {q: [{$error: busy}, {text: a}]}, expect: {text: a}",
    ),
    "sleeps add up to a timeout": (
        f"steps: [{{timeout: 15m, do: [{SLEEP_STEP}, {SLEEP_STEP}]}}]",
        "expect_error: {kind: timeout}",
    ),
    "parallel sleeps overlap": (
        f"steps: [{{timeout: 15m, for_each: '[1, 2]', concurrency: 2, do: {SLEEP_STEP}}}]",
        "assert: ['output | length == 2']",
    ),
    "an inner on_error cannot catch an outer timeout": (
        "steps: [{id: all, timeout: 1m, do: {call: std/sleep, with: {seconds: 99}, on_error: continue}}]",
        "expect_error: {kind: timeout, step: all}",
    ),
    "sleeps count against the time budget": (
        f"budget: {{time: 5m}}\nsteps: [{SLEEP_STEP}]",
        "expect_error: {kind: budget}",
    ),
}

FAILING = {
    "true is not 1": (ECHO, "given: {value: 1}, expect: {value: true}", "`value` differs"),
    "a field is compared exactly": (ECHO, "given: {value: {a: 1, b: 2}}, expect: {value: {a: 1}}", "`value` differs"),
    "a missing field is not null": (ECHO, "given: {value: 1}, expect: {valu: null}", "did you mean `value`"),
    "a false assertion": (ECHO, "given: {value: 2}, assert: [output.value == 3]", "left side: 2"),
    "an assertion that raises": (ECHO, "given: {value: 2}, assert: [output.nothing]", "nothing"),
    "an unexpected error": (FAILS, "assert: ['1 == 1']", "out of stock"),
    "no error": (ECHO, "given: {value: 1}, expect_error: {kind: failed}", "expected an error"),
    "a different error kind": (FAILS, "expect_error: {kind: tool}", "does not match `expect_error`"),
    "a different error step": (FAILS, "expect_error: {step: sto}", "does not match `expect_error`"),
    "a different error message": (FAILS, "expect_error: {message: in stock}", "does not match `expect_error`"),
    "nothing checked": (ECHO, "given: {value: 1}", "checks nothing"),
    "an empty expect": (ECHO, "given: {value: 1}, expect: {}", "checks nothing"),
    "a model without a stub": (SCORER, "expect: {score: 1}", "add `judge` to `assuming`"),
    "a nested model without a stub": (OUTER, "expect: {score: 1}", "add `outer.judge` to `assuming`"),
    "an effect under on_error": (CAUGHT, "expect: {caught: true}", "would act outside the test"),
    "an unstubbed effect cannot be expected as an error": (
        SHELL,
        "expect_error: {kind: tool}",
        "would act outside the test",
    ),
    "a response that violates returns": (
        SCORER,
        "assuming: {judge: {score: a}}, expect_error: {kind: model}",
        "is invalid",
    ),
    "a response that violates outputs": (CAUGHT, "assuming: {sh: {stdout: 1}}, expect: {caught: true}", "is invalid"),
    "an unknown output": (SHELL, "assuming: {sh: {stdot: x}}, expect: {stderr: ''}", "did you mean `stdout`"),
    "an unknown stub name": (SCORER, "assuming: {jugde: {score: 1}}, expect: {score: 1}", "did you mean `judge`"),
    "an unknown real name": (SHELL, "real: [nope], expect: {stdout: x}", "`nope` names no"),
    "stubbed and real": (SHELL, "real: [sh], assuming: {sh: {}}, expect: {stdout: ''}", "both"),
    "too few responses": (ASK_TWICE, "assuming: {say: [{text: a}]}, expect: {done: true}", "no response for call 2"),
    "an unused response": (SCORER, "assuming: {judge: [{score: 1}, {score: 2}]}, expect: {score: 1}", "1 of its 2"),
    "never called": (SHELL, "assuming: {sh: {}, shell: {}}, expect: {stdout: ''}", "never called"),
    "a misspelled special key": (SCORER, "assuming: {judge: {$eror: x}}, expect: {score: 1}", "`$error`"),
    "an unknown kind": (SCORER, "assuming: {judge: {$error: {kind: x}}}, expect_error: {kind: model}", "is invalid"),
    "$text for a tool": (SHELL, "assuming: {sh: {$text: x}}, expect: {stdout: x}", "is a tool"),
    "an early run of a session fails": (ECHO, "given: [{}, {value: 1}], expect: {value: 1}", "run 1 of the session"),
    "a file outside the workspace": (ECHO, "files: {../x: a}, given: {value: 1}, expect: {value: 1}", "outside"),
}


@pytest.mark.parametrize(("machine", "case"), PASSING.values(), ids=PASSING)
def test_passing_case_exits_with_zero(machine, case):
    result = run_case(machine, case)
    assert result.code == 0, result.out + result.err
    assert "1 passed, 0 failed" in result.out


@pytest.mark.parametrize(("machine", "case", "reason"), FAILING.values(), ids=FAILING)
def test_failing_case_reports_reason(machine, case, reason):
    result = run_case(machine, case)
    assert result.code == 1, result.out + result.err
    assert reason in result.out


def test_current_directory_is_neither_read_nor_written():
    write_test_file("real", "a/in.txt")
    assert run_case(COPY, "expect_error: {kind: tool, step: old}").code == 0
    assert run_case(COPY, "files: {a/in.txt: x}, expect: {bytes: 2}").code == 0
    assert {path.name for path in Path().iterdir()} == {"a", "case.yaml", "inner.yaml"}


def test_environment_variables_do_not_supply_inputs(monkeypatch):
    monkeypatch.setenv("REGION", "real")
    machine = "inputs: {region: {type: string, env: REGION, default: eu}}\nsteps: [{compute: '{{ input }}'}]"
    assert run_case(machine, "expect: {region: eu}").code == 0


@pytest.mark.parametrize(("machine", "name"), [(SCORER, "judge"), (OUTER, "outer.judge"), (OUTER, "outer")])
def test_real_step_calls_model(machine, name, monkeypatch):
    with ModelServer({"score": 7}) as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        result = run_case(machine, f"real: [{name}], expect: {{score: 7}}", "--model", "openai:test")
    assert (result.code, len(server.requests)) == (0, 1), result.out


def test_each_machine_loads_its_own_dotenv():
    with ModelServer({"score": 7}) as first, ModelServer({"score": 7}) as second:
        for directory, server in (("a", first), ("b", second)):
            write_test_file(
                f"ENGINE_MODEL=openai:test\nOPENAI_BASE_URL={server.url}\nOPENAI_API_KEY={directory}",
                f"{directory}/.env",
            )
            write_test_file(
                f"{SCORER}\nverifies: [{{test: it, real: [judge], expect: {{score: 7}}}}]", f"{directory}/judge.yaml"
            )
        assert run_cli("test").code == 0
    keys = [[request.headers["authorization"] for request in server.requests] for server in (first, second)]
    assert keys == [["Bearer a"], ["Bearer b"]]


def test_machine_with_undefined_model_alias_is_testable_offline():
    machine = write_test_file("""
        steps: [{id: say, ask: Hi, model: cheap}]
        verifies: [{test: it, assuming: {say: {text: Hello.}}, assert: ["calls.say[0].model == 'local'"]}]
    """)
    assert run_cli("test", machine, "--fuzz").code == 0
    for command in (["run", machine], ["test", machine, "--live"]):
        result = run_cli(*command)
        assert result.code == 2 and "--model cheap=NAME" in result.err


def test_exponential_call_paths_are_testable():
    for level in range(25):
        call = f"call: ./m{level + 1}.yaml"
        write_test_file(f"steps: [{{id: a, if: false, {call}}}, {{id: b, {call}}}]", f"m{level}.yaml")
    write_test_file("steps: [{id: say, ask: Hi}]", "m25.yaml")
    assuming = f"{{{'b.' * 26}say: {{text: Hello.}}}}"
    machine = write_test_file(
        f"steps: [{{id: b, call: ./m0.yaml}}]\nverifies: [{{test: it, assuming: {assuming}, expect: {{text: Hello.}}}}]"
    )
    assert run_cli("test", machine).code == 0


def test_case_without_file_access_creates_no_directory(monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", "missing")
    assert (
        run_cli("test", write_test_file("steps: [compute: 1]\nverifies: [{test: it, assert: ['files == {}']}]")).code
        == 0
    )
