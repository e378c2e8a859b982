import pytest

from support.checking import assert_error, assert_no_diagnostics

HEADER = """inputs: {word: string, words: [string], sizes: [integer]}
secrets: [TOKEN]
mcp: {one: {command: serve}, two: {url: "https://example.com", headers: {Key: "{{ secrets.TOKEN }}"}}}
steps:
"""
FLOWS = "flows: {outer: {run: inner}, inner: {ask: Hi., conversation: %smain}}"


def build_machine(*steps, marker=""):
    body = "".join(f"  - {{{step}}}\n" for step in steps)
    return HEADER + body + (FLOWS % marker if "run:" in body else "")


def build_ask_with_tool(tool):
    return f"ask: Go., tools: {{tool: {{{tool}}}}}"


@pytest.mark.parametrize(
    "step",
    [
        build_ask_with_tool("call: std/write_file, with: {path: a.md}"),
        build_ask_with_tool("call: std/http, with: {headers: {Key: '{{ secrets.TOKEN }}'}}"),
        build_ask_with_tool("call: std/shell, with: {command: 'ls {{ input.word | quote }}'}"),
        build_ask_with_tool("call: mcp/one, with: {anything: 1}"),
        "ask: Go., tools: [mcp/one/search, mcp/two/search]",
        "ask: Go., tools: {a: std/glob, b: std/glob}",
        "ask: Go., attach: '{{ input.words }}'",
        "ask: Go., attach: '{{ input.word }}'",
        "ask: Go., attach: []",
        "for_each: input.words, do: {run: outer}",
        "parallel: [{id: a, do: [{run: outer}, {run: inner}]}, {id: b, ask: Hi., conversation: other}]",
        "parallel: [{id: a, run: outer}, {id: b, compute: 1}], on_error: {run: outer}",
    ],
)
def test_valid_step_has_no_diagnostics(step):
    assert_no_diagnostics(build_machine(step))


@pytest.mark.parametrize(
    ("step", "code"),
    [
        (build_ask_with_tool("call: std/write_file, with: {§pth: a.md}"), "unknown-argument"),
        (build_ask_with_tool("call: std/write_file, with: {path: §1}"), "wrong-type"),
        (build_ask_with_tool("call: std/shell, with: {command: 'ls {{ §input.word }}'}"), "unquoted-shell"),
        ("ask: Go., tools: [std/glob, §std/glob]", "duplicate"),
        ("ask: Go., tools: [mcp/one, §mcp/one]", "duplicate"),
        ("ask: Go., attach: §'{{ input.sizes }}'", "wrong-type"),
        ("ask: Go., attach: §1", "wrong-type"),
        ("ask: Go., attach: '{{ secrets.§TOKEN }}'", "misplaced-secret"),
        ("ask_person: '{{ secrets.§TOKEN }}'", "misplaced-secret"),
        ("call: §mcp/one", "unknown-tool"),
        ("parallel: [{id: a, run: outer}, {id: b, ask: Hi., conversation: §main}]", "concurrent-conversation"),
    ],
)
def test_invalid_step_is_an_error(step, code):
    assert_error(build_machine(step), code)


def test_conversation_shared_through_flows_is_an_error():
    step = "for_each: input.words, concurrency: 2, do: {run: outer}"
    assert_error(build_machine(step, marker="§"), "concurrent-conversation", "`main`")


@pytest.mark.parametrize(
    ("step", "field"),
    [
        ("ask: Go., tools: [std/glob]", "text"),
        ("ask_person: Well.", "text"),
        ("ask_person: Well., returns: {ok: boolean}", "ok"),
        ("call: mcp/one/search, with: {query: a}", "text"),
        ("call: mcp/one/search", "data"),
    ],
)
def test_default_output_has_only_its_declared_fields(step, field):
    assert_no_diagnostics(build_machine(f"id: a, {step}", f"compute: '{{{{ steps.a.{field} }}}}'"))
    assert_error(build_machine(f"id: a, {step}", "compute: '{{ steps.a.§other }}'"), "unknown-field", f"`{field}`")


@pytest.mark.parametrize(
    ("server", "code"),
    [
        ("command: '{{ input.§wrod }}'", "unknown-field"),
        ("command: a, args: §'{{ input.word }}'", "wrong-type"),
        ("command: a, env: {A: '{{ secrets.§TOKEN }}'}", "unknown-secret"),
        ("command: '{{ steps.§first }}'", "step-out-of-scope"),
    ],
)
def test_mcp_server_templates_are_checked(server, code):
    assert_error(f"inputs: {{word: string}}\nmcp: {{a: {{{server}}}}}\nsteps: {{id: first, compute: a}}", code)


@pytest.mark.parametrize(
    "step",
    [
        "{parallel: [{id: a, ask: Hi., conversation: main}, {id: b, call: §./middle.yaml}]}",
        "{for_each: '[1, 2]', concurrency: 2, do: {ask: Hi., tools: [§./middle.yaml]}}",
    ],
)
def test_conversation_shared_through_called_machines_is_an_error(step):
    files = {
        "middle.yaml": "machine: middle\nsteps: [call: ./inner.yaml]",
        "inner.yaml": "machine: inner\nsteps: [{ask: Hi., conversation: main}]",
    }
    assert_error(f"steps:\n  - {step}", "concurrent-conversation", "`main`", files)
