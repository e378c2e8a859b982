import pytest

from engine.language import nodes
from support.loading import format_message_and_hint, get_only_diagnostic, parse_valid_machine


def parse_ask_step(keys):
    return parse_valid_machine(f"steps: [{{ask: Go., {keys}}}]").steps[0]


def test_tools_mapping_sets_tool_names():
    find, save = parse_ask_step(
        "tools: {find: std/glob, save: {call: std/write_file, with: {path: a}, approve: true}}"
    ).tools
    assert (find.name, find.reference.value, find.arguments, find.approve) == ("find", "std/glob", None, None)
    assert (save.name, save.arguments.evaluate({}), save.approve) == ("save", {"path": "a"}, nodes.ApprovalSpec())


def test_tools_accepts_list_or_single_reference():
    uses = parse_ask_step("tools: [std/glob, {call: std/shell, idempotent: true}]").tools
    assert [(use.name, use.idempotent) for use in uses] == [(None, None), (None, True)]
    assert [use.reference.value for use in parse_ask_step("tools: mcp/files").tools] == ["mcp/files"]


def test_optional_ask_keys_are_parsed():
    step = parse_ask_step(
        "tools: [std/glob], max_turns: 3, protocol: text, conversation: main, attach: [a.png, '{{ 1 }}.pdf']"
    )
    assert (step.max_turns, step.protocol, step.conversation.value) == (3, "text", "main")
    assert step.attach.evaluate({}) == ["a.png", "1.pdf"]


def test_ask_person_step_is_parsed():
    (step,) = parse_valid_machine("steps: [{ask_person: 'Refund?', returns: {ok: boolean}}]").steps
    assert isinstance(step, nodes.AskPersonStep)
    assert (step.verb, list(step.returns.validator.properties)) == ("ask_person", ["ok"])


def test_server_config_preserves_scalar_source_text():
    servers = parse_valid_machine("""
        mcp:
          files: {command: serve, args: [--version, 1.10], env: {DEBUG: true}}
          web: {url: "https://{{ input.host }}/mcp", headers: "{{ input.headers }}"}
        steps: {compute: 1}
    """).mcp
    assert servers["files"].evaluate({}) == {
        "command": "serve",
        "args": ["--version", "1.10"],
        "env": {"DEBUG": "true"},
    }
    variables = {"input": {"host": "example.com", "headers": {"A": "b"}}}
    assert servers["web"].evaluate(variables) == {"url": "https://example.com/mcp", "headers": {"A": "b"}}


@pytest.mark.parametrize(
    ("keys", "expected_text"),
    [
        ("tools: {a: std/glob, a: std/grep}", "`a`"),
        ("tools: {a b: std/glob}", "not a valid tool name"),
        ("tools: {a: }", "is empty"),
        ("tools: {a: {with: {}}}", "needs `call`"),
        ("tools: {a: {call: std/glob, args: {}}}", "did you mean `with`"),
        ("tools: {call: std/glob, with: {}}", "has no name"),
        ("tools: [{find: std/glob}]", "omit the `- `"),
        ("tools: [[std/glob]]", "one tool"),
        ("tools: '{{ input.tools }}'", "cannot be a template"),
        ("tools: [std/glob], max_turns: 0", "at least 1"),
        ("tools: [std/glob], protocol: txt", "did you mean `text`"),
        ("conversation: '{{ input.user }}'", "cannot be a template"),
        ("attach: {path: a.png}", "list of paths"),
    ],
)
def test_invalid_ask_key_gives_one_diagnostic(keys, expected_text):
    assert expected_text in format_message_and_hint(get_only_diagnostic(f"steps: [{{ask: Go., {keys}}}]"))


@pytest.mark.parametrize("keys", ["max_turns: 3", "protocol: text", "tools: [], max_turns: 3"])
def test_loop_settings_without_tools_give_warning(keys):
    diagnostic = get_only_diagnostic(f"steps: [{{ask: Go., {keys}}}]")
    assert (diagnostic.severity, diagnostic.code) == ("warning", "no-effect")


@pytest.mark.parametrize(
    ("server", "expected_text"),
    [
        ("a: serve", "must be a mapping"),
        ("a: {args: [x]}", "needs `command` or `url`"),
        ("a: {command: x, url: y}", "`url` cannot be used with `command`"),
        ("a: {url: y, env: {}}", "`env` cannot be used with `url`"),
        ("a: {comand: x}", "did you mean `command`"),
        ("a: {command: [x, y]}", "under `args`"),
        ("a: {command: ''}", "is empty"),
        ("a: {command: x, args: -y z}", "must be a list"),
        ("a: {command: x, env: {A: [b]}}", "must be text"),
        ("a/b: {command: x}", "not a valid server name"),
    ],
)
def test_invalid_server_gives_one_diagnostic(server, expected_text):
    assert expected_text in format_message_and_hint(get_only_diagnostic(f"mcp: {{{server}}}\nsteps: {{compute: 1}}"))
