import pytest
from lsprotocol import types as lsp

pytestmark = pytest.mark.asyncio(loop_scope="module")

MACHINE = """machine: main
inputs: {question: {type: string, description: What to find.}}
secrets: [TOKEN]
flows: {cleanup: {compute: 1}}
steps:
  - id: reason
    ask: Plan.
    returns: {action: {enum: [read, stop]}, files: [{fields: {path: string}}]}
  - STEP
  - {id: later, compute: 1}
"""


async def request_completion(editor, text, name="main.yaml"):
    editor.set_text(text, name)
    items = await editor.client.text_document_completion_async(lsp.CompletionParams(editor.document, editor.position))
    return {item.label: item for item in items}


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        ('ask: "{{ steps.reason.‸ }}"', "action files error"),
        ('ask: "😀 {{ steps.reason.‸', "action files error"),
        ('{ask: "{{ steps.reason.fi‸', "action files error"),
        ("ask: |\n      Text\n      {{ steps.‸", "reason"),
        ("if: steps.reason.‸", "action files error"),
        ("for_each: steps.reason.files[0].‸", "path"),
        ("if: (steps.reason.files | first).‸\n    compute: 1", "path"),
        ("if: steps.reason.action == '‸'", "read stop"),
        ('for_each: steps.reason.files\n    as: file\n    do: {ask: "{{ file.‸ }}"}', "path"),
        ('ask: "{% for file in steps.reason.files %}{{ file.‸"', "path"),
        ('ask: "{% for file in steps.reason.files %}{% endfor %}{{ ‸"', "steps input run range"),
        ("while: loop.‸\n    accumulate: {count: 0}\n    do: {compute: {}}", "count"),
        ('{call: std/http, with: {url: "{{ secrets.‸ }}"}}', "TOKEN"),
        ('ask: "{{ secrets.‸ }}"', ""),
        ("ask: Plain steps.‸", ""),
        ("ask: Text # steps.‸", ""),
        ("run: ‸", "cleanup"),
        ("states: {first: {next: ‸}, last: {}}", "first last"),
        ("ask: Text\n    protocol: ‸", "native json text"),
        ("match: steps.reason.action\n    when:\n      read: {compute: 1}\n      ‸", "stop"),
        ("{call: ./callee.yaml, with: {‸}}", "depth mode"),
        ("call: ./callee.yaml\n    with:\n      ‸", "depth mode"),
        ("call: ./callee.yaml\n    with:\n      ‸\n      depth: 1", "mode"),
        ("call: ./callee.yaml\n    with: {mode: ‸", "fast slow"),
    ],
)
async def test_completion_lists_exactly_the_valid_names(editor, step, expected):
    inputs = "{depth: integer, mode: {enum: [fast, slow]}}"
    editor.write_file("callee.yaml", f"machine: callee\ninputs: {inputs}\nsteps: {{compute: 1}}\n")
    assert set(await request_completion(editor, MACHINE.replace("STEP", step))) == set(expected.split())


@pytest.mark.parametrize(
    ("step", "included", "excluded"),
    [
        ("‸", "ask call id", "system with"),
        ("ask: Text\n    ‸", "system returns retry", "ask call with"),
        ("do: {compute: 1}\n    ‸", "while for_each", "ask"),
        ("call: ‸", "std/glob ./tool.py:add", "./main.yaml"),
        ("{ask: Text, tools: [std/g‸]}", "std/glob", ""),
        ('ask: "{{ input.question | ‸ }}"', "upper length", "round"),
        ('ask: "{{ input.question.‸ }}"', "split", "keys"),
        ("if: input.question is ‸", "defined", "upper_case"),
        ("compute: 1\nverifies:\n  - test: one\n    assuming:\n      ‸\nflows:", "reason", "test"),
        ("compute: 1\nverifies:\n  - test: one\n    assert: calls.reason[0].‸\nflows:", "prompt output", "action"),
    ],
)
async def test_completion_depends_on_the_context(editor, step, included, excluded):
    editor.write_file("tool.py", "def add(): pass\n")
    labels = set(await request_completion(editor, MACHINE.replace("STEP", step)))
    assert labels >= set(included.split())
    assert labels.isdisjoint(excluded.split())


async def test_completion_replaces_the_partial_word(editor):
    items = await request_completion(editor, MACHINE.replace("STEP", "call: std/read_f‸"))
    assert "call: std/read_file\n" in editor.apply_edits(editor.document.uri, [items["std/read_file"].text_edit])
    items = await request_completion(editor, "mach‸", "new.yaml")
    assert editor.apply_edits(editor.document.uri, [items["machine"].text_edit]) == "machine: "


async def test_included_template_has_the_scope_of_its_step(editor):
    editor.write_file("main.yaml", MACHINE.replace("STEP", "ask: \"{% include 'prompt.md' %}\""))
    items = await request_completion(editor, "Read\n{{ steps.reason.‸", "prompt.md")
    assert items["files"].detail == "[{path: string}]"


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        ('ask: "{{ steps.reason.act‸ion }}"', 'action: "read" | "stop"'),
        ('ask: "{{ steps.‸reason.action }}"', 'reason: {action: "read" | "stop", files: [{path: string}]}'),
        ('ask: "{{ input.question | trun‸cate(5) }}"', "truncate("),
        ("{id: cou‸nt, compute: {total: 1}}", "count: {total: integer}"),
        ("ask: Text\n    sys‸tem: Text", "system\n\nWith `ask`: the system prompt."),
        ("call: std/read‸_file", "std/read_file(path: string"),
        ("{call: std/read_file, with: {pa‸th: a}}", "path: string"),
        ("ask: Plain te‸xt", None),
    ],
)
async def test_hover_shows_the_type_and_the_description(editor, step, expected):
    editor.set_text(MACHINE.replace("STEP", step))
    hover = await editor.client.text_document_hover_async(lsp.HoverParams(editor.document, editor.position))
    assert (hover and hover.contents.value[: len(expected)]) == expected


async def test_completion_and_hover_import_no_untrusted_python(editor):
    editor.write_file("tool.py", "open(__file__ + '.txt', 'w').close()\ndef add(left: int): pass\n")
    assert await request_completion(editor, MACHINE.replace("STEP", "{call: ./tool.py:add, with: {‸}}")) == {}
    editor.set_text(MACHINE.replace("STEP", "call: ./tool.py:a‸dd"))
    hover = await editor.client.text_document_hover_async(lsp.HoverParams(editor.document, editor.position))
    assert hover.contents.value == "./tool.py:add: Python function"
    assert not (editor.directory / "tool.py.txt").exists()
