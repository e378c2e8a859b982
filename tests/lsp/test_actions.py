import pytest
from lsprotocol import types as lsp

from support.editor import start_editor

pytestmark = pytest.mark.asyncio(loop_scope="module")

HEADER = "machine: main\ninputs: {question: string}\nsteps:\n  - "
TESTED_MACHINE = """machine: main
steps: {compute: {total: 1}}
verifies:
  - test: total
    expect: {total: 1}
  - {test: total is two, expect: {total: 2}}
"""


async def request_action(editor, text):
    [diagnostic] = await editor.check_text(text)
    params = lsp.CodeActionParams(editor.document, diagnostic.range, lsp.CodeActionContext([diagnostic]))
    [action] = await editor.client.text_document_code_action_async(params)
    return action


async def execute_command(editor, command):
    params = lsp.ExecuteCommandParams(command.command, command.arguments)
    return await editor.client.workspace_execute_command_async(params)


async def request_lenses(editor):
    editor.write_file("main.yaml", TESTED_MACHINE)
    await editor.check_text(TESTED_MACHINE)
    return await editor.client.text_document_code_lens_async(lsp.CodeLensParams(editor.document))


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        ('ask: "😀 {{ input.questoin }}"', 'ask: "😀 {{ input.question }}"'),
        ('ask: "{{ question.strip() }}"', 'ask: "{{ input.question.strip() }}"'),
        ('ask: "{{ input.question | uper }}"', 'ask: "{{ input.question | upper }}"'),
        ("prompt: Text", "ask: Text"),
        ("{ask: Text, sytem: Text}", "{ask: Text, system: Text}"),
        ("call: std/clokc", "call: std/clock"),
        ("call: clock", "call: std/clock"),
        ("call: ./calee.yaml", "call: ./callee.yaml"),
        ("ask: {{ input.question }} # comment", 'ask: "{{ input.question }}" # comment'),
        ("compute: {text: {{ input.question }}}", 'compute: {text: "{{ input.question }}"}'),
        ('ask: Say: "it\'s"', "ask: 'Say: \"it''s\"'"),
        ("compute: input.question", 'compute: "{{ input.question }}"'),
        ('{call: std/glob, with: {pattern: "{{ secrets.KEY }}"}}', "secrets: [KEY]\nsteps:"),
    ],
)
async def test_quick_fix_removes_the_diagnostic(editor, step, expected):
    editor.write_file("callee.yaml", "machine: callee\nsteps: {compute: 1}\n")
    action = await request_action(editor, f"{HEADER}{step}\n")
    text = editor.apply_edits(editor.document.uri, action.edit.changes[editor.document.uri])
    assert f"{expected}\n" in text
    assert await editor.check_text(text) == []


async def test_trust_action_enables_python_tools(tmp_path):
    async with start_editor(tmp_path) as editor:
        editor.write_file("tool.py", "def add(left: int) -> int: return left\n")
        action = await request_action(editor, HEADER + "{call: ./tool.py:add, with: {left: one}}\n")
        assert action.title == f"Trust {tmp_path} and import its Python tools"
        # lsprotocol decodes a code action that has a command as a bare `Command`, without its arguments.
        editor.client.workspace_execute_command(
            lsp.ExecuteCommandParams("engine.trustWorkspace", [editor.document.uri])
        )
        assert [diagnostic.code for diagnostic in await editor.wait_for_diagnostics()] == ["wrong-type"]


async def test_code_lens_runs_one_saved_test(tmp_path):
    async with start_editor(tmp_path, "--trust", tmp_path) as editor:
        passing, failing = await request_lenses(editor)
        assert (passing.range.start.line, failing.range.start.line) == (3, 5)
        assert await execute_command(editor, passing.command) is True
        assert "1 passed" in editor.client.messages[-1].message
        assert await execute_command(editor, failing.command) is False
        assert "total is two" in editor.client.messages[-1].message
        await editor.check_text("\n" + TESTED_MACHINE)
        assert await execute_command(editor, passing.command) is False
        assert editor.client.messages[-1].message == "save main.yaml to run the test"


async def test_code_lens_asks_for_trust(tmp_path):
    async with start_editor(tmp_path) as editor:
        choices = [None, lsp.MessageActionItem("Trust and run")]
        editor.client.feature(lsp.WINDOW_SHOW_MESSAGE_REQUEST)(lambda params: choices.pop(0))
        passing, _ = await request_lenses(editor)
        assert [await execute_command(editor, passing.command) for _ in range(3)] == [False, True, True]
        assert len(editor.client.messages) == 2
