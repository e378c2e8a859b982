import re

import pytest
from lsprotocol import types as lsp
from pygls.exceptions import JsonRpcException

from support.editor import CURSOR

pytestmark = pytest.mark.asyncio(loop_scope="module")

# `old` is each occurrence of the symbol, and `OLD` the same text where it is not one. The first line defines it.
MACHINES = {
    "step": """steps:
  - {id: old, ask: "😀 OLD steps.OLD"}
  - if: steps.‸old.text != 'steps.OLD'
    ask: >
      {{ steps['old'].text }} {# steps.OLD #}
      {% raw %}{{ steps.OLD }}{% endraw %} {{ steps.old.text }}
verifies:
  - {test: OLD, assuming: {old: {text: OLD}}, real: [old], assert: calls.old, expect_error: {step: old}}
""",
    "branch": """steps:
  - {id: both, parallel: [{id: ‸old, compute: {OLD: 1}}]}
  - compute: "{{ steps.both.old.OLD }}"
""",
    "handoff": """steps:
  - {id: route, ask: Route., handoffs: [‸old], on_error: {if: "error.step == 'old'", compute: 1}}
  - {id: old, ask: Answer.}
verifies: {test: one, assuming: {route: {$call: {tool: transfer_to_old}}}, assert: "calls['old']"}
""",
    "final state": """outputs: {state: {enum: [old]}}
steps: {states: {‸old: {}}}
verifies: {test: one, expect: {state: old}, assert: "output.state == 'old'"}
""",
    "flow": "flows: {old: {id: OLD, compute: 1}}\nsteps: [{run: ‸old}, {run: 'old'}]\n",
    "state": """steps:
  - id: review
    start: old
    states: {first: {next: [{if: true, to: ‸old}, old]}, old: {}}
  - {if: "steps.review.state == 'old'", states: {OLD: {}}}
  - {match: steps.review.state, when: {old: {compute: 1}}}
""",
    "tool": """steps: {id: agent, ask: Find., tools: {old: std/glob}}
verifies: {test: one, assuming: {agent: [{$call: {tool: ‸old}}], old: {}}, assert: calls.old}
""",
    "server": "mcp: {old: {command: OLD}}\nsteps: {call: mcp/‸old/OLD}\n",
}


def open_machine(editor, text):
    editor.set_text("machine: main\n" + text.replace("OLD", "old"))


async def request_definition(editor):
    [location] = await editor.client.text_document_definition_async(
        lsp.DefinitionParams(editor.document, editor.position)
    )
    return location


async def request_rename(editor, new_name="new"):
    params = lsp.RenameParams(text_document=editor.document, position=editor.position, new_name=new_name)
    changes = (await editor.client.text_document_rename_async(params)).document_changes
    results = {}
    for change in changes:
        if isinstance(change, lsp.RenameFile):
            results[change.old_uri.rpartition("/")[2]] = change.new_uri.rpartition("/")[2]
        else:
            uri = change.text_document.uri
            results[uri.rpartition("/")[2]] = editor.apply_edits(uri, change.edits)
    return results


@pytest.mark.parametrize("kind", MACHINES)
async def test_rename_and_references_cover_exactly_the_occurrences(editor, kind):
    open_machine(editor, text := MACHINES[kind])
    expected = "machine: main\n" + text.replace(CURSOR, "").replace("old", "new").replace("OLD", "old")
    assert await request_rename(editor) == {"main.yaml": expected}
    params = lsp.ReferenceParams(lsp.ReferenceContext(include_declaration=False), editor.document, editor.position)
    assert len(await editor.client.text_document_references_async(params)) == text.count("old") - 1


@pytest.mark.parametrize("kind", MACHINES)
async def test_definition_is_the_id_or_the_key(editor, kind):
    open_machine(editor, MACHINES[kind])
    location = await request_definition(editor)
    text = editor.apply_edits(location.uri, [lsp.TextEdit(location.range, "TARGET")])
    assert re.search(r"id: TARGET|[{ ]TARGET: (\{id|\{\}|std|\{command)", text)


async def test_step_is_renamed_in_includes_and_in_the_tests_of_callers(editor):
    editor.write_file("prompt.md", "{{ steps.old.text }}")
    caller = "machine: caller\nsteps: {id: outer, call: ./main.yaml}\nverifies: {test: t, assuming: {outer.old: {}}}\n"
    editor.write_file("caller.yaml", caller)
    open_machine(editor, "steps: [{id: ‸old, ask: Plan.}, {ask: \"{% include 'prompt.md' %}\"}]\n")
    results = await request_rename(editor)
    assert results["prompt.md"] == "{{ steps.new.text }}"
    assert results["caller.yaml"] == caller.replace("old", "new")


@pytest.mark.parametrize(
    ("step", "name"), [("ask: \"{% include 'par‸ts/old.md' %}\"", "old.md"), ("call: ./par‸ts/old.yaml", "old.yaml")]
)
async def test_file_is_found_and_renamed_in_every_machine(editor, step, name):
    editor.write_file(f"parts/{name}", "machine: part\nsteps: {compute: 1}\n")
    editor.write_file("other.yaml", other := f"machine: other\nsteps:\n  {step.replace(CURSOR, '')}\n")
    open_machine(editor, f"steps:\n  {step}\n")
    assert (await request_definition(editor)).uri == editor.get_uri(f"parts/{name}")
    results = await request_rename(editor)
    assert results["other.yaml"] == other.replace("old", "new")
    assert results[name] == name.replace("old", "new")


async def test_python_tool_is_found_and_renamed_without_an_import(editor):
    editor.write_file("tool.py", "raise SystemExit\nasync def old(): pass\n")
    open_machine(editor, text := "steps: {call: ./to‸ol.py:old}\nverifies: {test: t, assuming: {old: {}}}\n")
    assert (await request_definition(editor)).range.start == lsp.Position(1, 10)
    assert await request_rename(editor) == {
        "main.yaml": "machine: main\n" + text.replace(CURSOR, "").replace("old", "new"),
        "tool.py": "raise SystemExit\nasync def new(): pass\n",
    }
    editor.write_file("other.py", "from tool import old\n")
    with pytest.raises(JsonRpcException, match="Python code also mentions `old`"):
        await request_rename(editor)


async def test_standard_tool_has_a_definition_and_cannot_be_renamed(editor):
    open_machine(editor, "steps: {call: std/gl‸ob}\n")
    assert (await request_definition(editor)).uri.endswith("stdlib_tools/glob.yaml")
    with pytest.raises(JsonRpcException, match="outside the workspace"):
        await editor.client.text_document_prepare_rename_async(
            lsp.PrepareRenameParams(editor.document, editor.position)
        )


@pytest.mark.parametrize(("new_name", "message"), [("other", "used twice"), ("a b", "not a valid step name")])
async def test_rename_that_would_break_the_machine_fails(editor, new_name, message):
    open_machine(editor, "steps: [{id: ‸old, compute: 1}, {id: other, compute: 1}]\n")
    with pytest.raises(JsonRpcException, match=message):
        await request_rename(editor, new_name)
