"""Exfiltration paths, and similar machines that have none. A `§` marks each expected warning."""

import pytest

from support.checking import assert_no_diagnostics, assert_warning

HEADER = "inputs: {url: string}\nsecrets: [KEY]\nmcp: {mail: {command: server}}\n"
FETCH = "{id: page, call: std/http, with: {url: 'https://example.com/'}}"
READ = "{id: notes, call: std/read_file, with: {path: notes.md}}"
FILES = {
    "get.yaml": "machine: get\ninputs: {url: string}\nsteps: [{call: std/http, with: {url: '{{ input.url }}'}}]",
    "notes.yaml": f"machine: notes\nsteps: [{READ}]",
}


def check_machine(permissions, steps, expected_text=""):
    machine = f"{HEADER}permissions: {{{permissions}}}\nsteps: [{', '.join(steps)}]"
    if "§" in machine:
        assert_warning(machine, "exfiltration", expected_text, FILES)
    else:
        assert_no_diagnostics(machine, FILES)


@pytest.mark.parametrize(
    ("permissions", "tools"),
    [
        ("http: allow", "std/read_file, §std/http"),
        ("http: ['*']", "std/recall, §std/http"),
        ("http: allow", "./notes.yaml, §./get.yaml"),
        ("shell: allow", "mcp/mail, §std/shell"),
        ("shell: sandbox, sandbox: {network: true}", "std/http, §std/shell"),
        ("mcp: allow", "std/grep, §mcp/mail/send_email"),
        ("", "std/read_file, std/http"),
        ("http: allow", "std/calculate, std/http"),
        ("http: [example.com]", "std/read_file, std/http, ./get.yaml"),
        ("http: allow", "std/read_file, {call: std/http, approve: true}"),
        ("http: allow", "std/read_file, {call: std/http, with: {url: 'https://example.com/'}}"),
        ("shell: allow", "std/read_file, std/shell"),
        ("shell: sandbox", "std/http, std/shell"),
        ("mcp: allow", "std/grep, mcp/mail/list_senders, {call: mcp/mail/send_email, with: {to: ann}}"),
    ],
)
def test_agent_with_sources_and_a_sink_among_its_tools(permissions, tools):
    check_machine(permissions, [f"{{ask: Go., tools: [{tools}]}}"])


@pytest.mark.parametrize(
    "steps",
    [
        [READ, "{ask: '{{ steps.notes.content }}', tools: [§std/http]}"],
        [READ, "{ask: Go., tools: [std/http]}"],
        [READ, "{let: {text: '{{ steps.notes.content }}'}, ask: '{{ text }}', tools: [§std/http]}"],
        [READ, "{for_each: steps.notes.content.split(), do: {ask: '{{ item }}', tools: [§std/http]}}"],
        [
            READ,
            "{for_each: steps.notes.content.split(), do: {compute: '{{ item }}'}}",
            "{for_each: '[1]', do: {ask: '{{ item }}', tools: [std/http]}}",
        ],
        ["{ask: A., conversation: c, tools: [std/grep]}", "{ask: B., conversation: c, tools: [§std/http]}"],
        ["{ask: Go., attach: a.pdf, tools: [§std/http]}"],
        [
            "{id: a, ask: A., tools: [std/grep], returns: {ok: boolean}}",
            "{ask: '{{ steps.a.ok }}', tools: [std/http]}",
        ],
        [
            "{id: api, call: std/http, with: {url: 'https://example.com/', headers: {key: '{{ secrets.KEY }}'}}}",
            "{ask: '{{ steps.api.text }}', tools: [§std/http]}",
        ],
    ],
)
def test_private_data_reaches_the_model_through_the_prompt(steps):
    check_machine("http: allow", steps)


@pytest.mark.parametrize(
    "call",
    [
        "call: §std/http, with: {url: '{{ steps.pick.text }}'}",
        "call: §std/http, with: {url: 'https://{{ steps.pick.text }}/'}",
        "call: std/http, with: {url: 'https://example.com/{{ steps.pick.text | urlencode }}'}",
        "call: std/http, with: {url: '{{ input.url }}', body: '{{ steps.pick.text }}'}",
    ],
)
def test_later_request_to_a_host_that_the_model_chose(call):
    pick = "{id: pick, ask: '{{ steps.page.text }} {{ steps.notes.content }}'}"
    check_machine("http: allow", [FETCH, READ, pick, f"{{{call}}}"])


def test_warning_shows_both_paths_and_the_fix():
    steps = [
        READ,
        "{id: brief, ask: '{{ steps.notes.content }}'}",
        "{id: agent, ask: '{{ steps.brief.text }}', tools: [§std/http]}",
    ]
    paths = "(`std/http` -> `agent`) and private data (`std/read_file` -> `notes` -> `brief` -> `agent`)"
    check_machine("http: allow", steps, paths)
    check_machine("http: allow", steps, "`permissions: {http: [api.example.com]}`")


def test_long_path_is_abbreviated():
    chain = [f"{{id: s{index + 1}, compute: '{{{{ steps.s{index} }}}}'}}" for index in range(9)]
    steps = ["{id: s0, call: std/list_dir}", *chain, "{id: agent, ask: '{{ steps.s9 }}', tools: [§std/http]}"]
    check_machine("http: allow", steps, "(`std/list_dir` -> `s0` -> ... -> `s8` -> `s9` -> `agent`)")
