"""Machines that cause a warning, and similar ones that must not."""

import pytest

from support.checking import assert_error, assert_no_diagnostics, assert_warning

INPUTS = "inputs: {text: string, n: integer, kind: {enum: [a, b]}, words: [string]}\nsecrets: [KEY]\n"


def assert_warning_if_marked(machine, code, expected_text="", files=None):
    """Assert a warning at each `§` marker, or no diagnostics if there is none."""
    if "§" in machine:
        assert_warning(INPUTS + machine, code, expected_text, files)
    else:
        assert_no_diagnostics(INPUTS + machine, files)


@pytest.mark.parametrize(
    "body",
    [
        "{ask: §Next., %s}",
        "{let: {task: '{{ input.text }}'}, ask: §'{{ task }} {{ steps.before.text }}', %s}",
        "[{id: write, ask: §Write.}, {ask: '{{ steps.write.text }}', %s}]",
        "{ask: Next., system: '{{ loop.done }}', %s}",
        "{let: {a: '{{ loop.done }}', b: '{{ a }}'}, ask: '{{ b }}', %s}",
        "[{id: now, call: std/clock}, {ask: '{{ steps.now.iso }}', %s}]",
        "{ask: Next., conversation: main, %s}",
        "{ask: Next., tools: [std/glob], %s}",
        "{ask: Next., if: not loop.done, %s}",
    ],
)
def test_loop_invariant_prompt_is_a_warning(body):
    loop = f"{{while: not loop.done, accumulate: {{done: false}}, do: {body % 'returns: {done: boolean}'}}}"
    assert_warning_if_marked(f"steps: [{{id: before, ask: Hi}}, {loop}]", "blind-prompt")


def test_invariant_prompt_is_a_warning_only_in_a_cyclic_state():
    machine = """steps:
      - states:
          plan: {do: {ask: Plan.}, next: draft}
          draft: {do: {id: text, run: write}, next: judge}
          judge:
            do: {id: verdict, ask: "{{ steps.text }}", returns: {ok: boolean}}
            next: [{if: steps.verdict.ok, to: between}, draft]
          between: {do: {ask: Thanks.}, next: wait}
          wait: {next: [{if: input.n, to: wait}, end]}
          end: {do: {ask: Bye.}}\nflows: {write: {ask: §Write.}}"""
    assert_warning_if_marked(machine, "blind-prompt")


@pytest.mark.parametrize(
    "url",
    [
        "https://example.com/search?q={{ §input.text }}",
        "{{ input.text }}/users/{{ §input.text | urlencode | trim ~ input.text }}",
        "https://example.com/{% for word in input.words %}{{ §word }}/{% endfor %}",
        "{{ input.text }}",
        "https://{{ input.text }}:{{ input.n }}/{{ input.kind }}/{{ input.n + 1 }}?key={{ secrets.KEY }}",
        "https://example.com/?q={{ encoded if input.n else 'none' }}",
        "https://example.com/{{ input.words | map('urlencode') | join('/') }}",
    ],
)
def test_unencoded_value_in_url_path_or_query_is_a_warning(url):
    step = f'{{let: {{encoded: "{{{{ input.text | urlencode }}}}"}}, call: std/http, with: {{url: "{url}"}}}}'
    assert_warning_if_marked(f"steps: [{step}]", "unencoded-url", "urlencode")


@pytest.mark.parametrize(
    ("permissions", "step"),
    [
        ("shell: deny", "call: §std/shell, with: {command: '{{ input.text }}'}"),
        ("shell: deny", "ask: Go., tools: [std/glob, §std/shell]"),
        ("shell: [git status]", "call: §std/shell, with: {command: git push}"),
        ("shell: [git status]", "call: §std/shell, with: {command: 'git push {{ input.text | quote }}'}"),
        ("shell: [git status]", "call: §std/shell, with: {command: [rm, '{{ input.text }}']}"),
        ("shell: [git status]", "call: std/shell, with: {command: 'git {{ input.text | quote }}'}"),
        ("shell: [git status]", "call: std/shell, with: {command: 'git stat{{ input.text | quote }}'}"),
        ("shell: [git status]", "call: std/shell, with: {command: 'git status -s {{ input.text | quote }}'}"),
        ("shell: [git status]", "ask: Go., tools: [std/shell]"),
        ("write: [out/**]", "call: §std/write_file, with: {path: a.md, content: '{{ input.text }}'}"),
        ("write: [out/**]", "call: std/write_file, with: {path: out/a.md, content: x}"),
        ("write: [out/**]", "call: std/write_file, with: {path: '{{ input.text }}', content: x}"),
        ("", "call: §std/read_file, with: {path: .env}"),
        ("", "call: std/read_file, with: {path: /where/the/workspace/is/a.md}"),
        ("read: [docs/**]", "call: std/grep, with: {pattern: x, glob: '{{ input.text }}'}"),
        ("read: [docs/**]", "call: std/glob, with: {pattern: '**/*.md'}"),
        ("http: [example.com]", "call: §std/http, with: {url: 'https://example.org/{{ input.n }}'}"),
        ("http: [example.com]", "call: std/http, with: {url: 'https://example.{{ input.text }}/'}"),
        ("mcp: deny", "ask: Go., tools: [§mcp/shop]"),
        ("mcp: [shop/find]", "call: §mcp/shop/buy"),
        ("mcp: [shop/find]", "ask: Go., tools: [mcp/shop, mcp/shop/find]"),
    ],
)
def test_always_denied_call_is_a_warning(permissions, step):
    assert_warning_if_marked(
        f"permissions: {{{permissions}}}\nmcp: {{shop: {{command: serve}}}}\nsteps: [{{{step}}}]", "denied-call"
    )


@pytest.mark.parametrize(("marker", "condition"), [("§", ""), ("", "if: input.save, ")])
def test_callee_call_denied_by_the_caller_is_a_warning_only_if_unconditional(marker, condition):
    step = f"{{{condition}call: std/write_file, with: {{path: a, content: b}}}}"
    files = {"save.yaml": f"machine: save\ninputs: {{save?: boolean}}\nsteps: [{step}]"}
    assert_warning_if_marked(
        f"permissions: {{write: deny}}\nsteps: [{{call: {marker}./save.yaml}}]", "denied-call", "write_file", files
    )


@pytest.mark.parametrize(
    ("machine", "code"),
    [
        ("steps: [{ask: A}]\nflows: {§a: {run: b}, §b: {ask: B}}", "unused-flow"),
        ("steps: [{ask: A, on_error: {run: a}}]\nflows: {a: {run: b}, b: {ask: B}}", None),
        ("steps: [{states: {a: {next: c}, §b: {next: c}, c: {}}}]", "unreachable-state"),
        ("steps: [{start: b, states: {a: {}, b: {next: a}}}]", None),
        ("steps: [{states: {a: {next: [b, {if: input.n, to: §b}]}, b: {}}}]", "unreachable-transition"),
        ("steps: [{states: {§a: {next: [{if: input.n, to: b}]}, b: {}}}]", "missing-transition"),
        ("steps: [{states: {a: {next: [{if: input.n > 1, to: b}, {if: input.n <= 1, to: b}]}, b: {}}}]", None),
        ("steps: [§{states: {a: {next: b}, b: {next: a}}}]", "no-final-state"),
        ("steps: [{states: {a: {do: {if: input.n, return: 1}, next: a}}}]", None),
        ("steps: [{return: 1}, §{ask: A}]", "unreachable-step"),
        ("steps: [{fail: No., on_error: continue}, {if: input.n, return: 1}, {ask: A}]", None),
        ("outputs: {§reply?: string}\nsteps: [{compute: {relpy: x}}]", "unset-output"),
        ("outputs: {reply?: string}\nsteps: [{if: input.n, return: {reply: x}}, {compute: {}}]", None),
        ("outputs: {version: {type: integer, default: 1}}\nsteps: [{compute: {}}]", None),
        (
            "outputs: {as: {enum: [spam, ham]}}\nsteps: [{compute: {as: §\"{{ 'sapm' if input.n else 'ham' }}\"}}]",
            "enum-mismatch",
        ),
        (
            "outputs: {as: {enum: [bug, ok]}}\nsteps: [{compute: {as: §\"{{ 'ubg' if input.n else 'ok' }}\"}}]",
            "enum-mismatch",
        ),
        ("outputs: {team: string}\nsteps: [{compute: {team: a}, on_error: {compute: {§taem: b}}}]", "misspelt-output"),
        ("outputs: {team: string}\nsteps: [{compute: {team: a}, on_error: {compute: {other: b}}}]", None),
        ("outputs: {team: string}\nsteps: [{compute: {team: a, teams: [b]}}]", None),
        ("steps: [{ask: Hi, returns: {tags: {type: array, §maxLength: 3}}}]", "no-effect"),
        ("steps: [{ask: Hi, returns: {tags: {type: [array, string], maxLength: 3}, n: {minimum: 1}}}]", None),
        ("outputs: {as: {enum: [a]}}\nsteps: [{compute: {as: '{{ input.kind }}'}}]", None),
    ],
)
def test_unreachable_or_ineffective_construct_is_a_warning(machine, code):
    assert_warning_if_marked(machine, code)


def test_error_suppresses_the_warnings_that_it_causes():
    assert_error("steps: [{run: §wrok}]\nflows: {work: {ask: A}}", "unknown-name")


def test_templated_enum_has_the_item_type_of_its_list():
    ask = "{id: pick, ask: A, returns: {word: {enum: '{{ input.words }}'}}}"
    assert_error(f"{INPUTS}steps: [{ask}, {{compute: '{{{{ steps.pick.word §- 1 }}}}'}}]", "wrong-type")


def test_field_types_are_inferred_through_flatten():
    lists = "inputs: {pages: [[{fields: {title: string}}]]}\n"
    assert_error(lists + "steps: [{for_each: input.pages | flatten, do: {ask: '{{ item.§titel }}'}}]", "unknown-field")
