from pathlib import Path

import pytest
from lsprotocol import types as lsp

from engine.tools.machine_files import iter_machine_files
from support.editor import start_editor

pytestmark = pytest.mark.asyncio(loop_scope="module")

HEADER = "machine: main\ninputs: {question: string}\nsteps:\n"
TOOL = """from pathlib import Path
Path(__file__).with_name("imported.txt").touch()
print("output at import time")
def add(left: int) -> int: return left
"""


def get_codes(diagnostics):
    return [diagnostic.code for diagnostic in diagnostics]


async def test_unsaved_text_is_checked_after_each_edit(editor):
    [diagnostic] = await editor.check_text(HEADER + '  - ask: "😀\u2028 {{ input.questoin }}"\r\n')
    assert diagnostic.range == lsp.Range(lsp.Position(3, 23), lsp.Position(3, 31))
    assert diagnostic.severity == lsp.DiagnosticSeverity.Error
    assert "did you mean `question`?" in diagnostic.message
    assert await editor.check_text(HEADER + '  - ask: "{{ input.question }}"\n') == []


@pytest.mark.parametrize("step", ['ask: "{{ input.', "ask: {{ input", "compute: [1,", 'ask: "{{ input. }}"'])
async def test_incomplete_text_has_a_syntax_error(editor, step):
    assert get_codes(await editor.check_text(f"{HEADER}  - {step}")) == ["syntax"]


async def test_misspelled_machine_key_is_reported(editor):
    await editor.check_text(HEADER + "  - compute: 1\n")
    assert get_codes(await editor.check_text("machin: main\nsteps: {compute: 1}\n")) == ["unknown-key"]


async def test_other_yaml_is_ignored(editor):
    editor.set_text("steps: [checkout]\n", "ci.yaml")
    await editor.check_text(HEADER + "  - compute: 1\n")
    assert editor.get_uri("ci.yaml") not in editor.client.diagnostics


async def test_unsaved_include_is_checked_and_cleared_with_its_machine(editor):
    editor.write_file("prompt.md", "{{ input.question }}")
    assert await editor.check_text(HEADER + "  - ask: \"{% include 'prompt.md' %}\"\n") == []
    assert get_codes(await editor.check_text("{{ input.other }}", "prompt.md")) == ["unknown-field"]
    editor.close_document("main.yaml")
    assert await editor.wait_for_diagnostics("prompt.md") == []


@pytest.mark.parametrize(
    "step",
    [
        "call: ./tool.py:add",
        "call: tool:add",
        "call: engine.stdlib_tools.py:add",
        "call: engine.__main__:main",
        "call: ./callee.yaml",
        "{ask: Add., tools: [./tool.py:add]}",
        "{ask: Add., returns: ./tool.py:Sum}",
    ],
)
async def test_untrusted_workspace_imports_no_python(editor, step):
    editor.write_file("tool.py", TOOL)
    editor.write_file("engine.stdlib_tools.py", TOOL)
    editor.write_file("callee.yaml", "machine: callee\nsteps: {call: ./tool.py:add}\n")
    editor.set_text(f"{HEADER}  - {step}\n")
    [diagnostic] = await editor.wait_for_diagnostics("callee.yaml" if "callee" in step else "main.yaml")
    assert (diagnostic.code, diagnostic.severity) == ("untrusted", lsp.DiagnosticSeverity.Information)
    assert not (editor.directory / "imported.txt").exists()


async def test_trusted_workspace_checks_python_tools_and_follows_edits(tmp_path):
    async with start_editor(tmp_path, "--trust", tmp_path) as editor:
        editor.write_file("tool.py", TOOL)
        text = HEADER + "  - {call: ./tool.py:add, with: {left: one}}\n"
        assert get_codes(await editor.check_text(text)) == ["wrong-type"]
        assert (tmp_path / "imported.txt").exists()
        editor.write_file("tool.py", TOOL.replace(": int", ": str") + "\n")
        editor.client.text_document_did_save(lsp.DidSaveTextDocumentParams(editor.document))
        assert await editor.wait_for_diagnostics() == []


async def test_diagnostics_follow_unchanged_templates_that_move(editor):
    step = '- ask: "{{ input.other }}"\n'
    for padding, indent in [("", ""), ("\n\n", "    "), ("", "  ")]:
        diagnostics = await editor.check_text(HEADER + padding + (indent + step) * 2)
        expected = [lsp.Position(line + len(padding), 17 + len(indent)) for line in (3, 4)]
        assert [diagnostic.range.start for diagnostic in diagnostics] == expected


async def test_untrusted_examples_have_no_false_diagnostics(editor):
    paths = list(iter_machine_files(Path(__file__).parents[2] / "machines"))
    assert paths
    for path in paths:
        diagnostics = await editor.check_text(path.read_text(encoding="utf-8"), path)
        assert set(get_codes(diagnostics)) <= {"untrusted"}, path
