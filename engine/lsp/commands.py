"""The code lens that runs one test, and the commands that execute the workspace's code."""

import asyncio
import sys
from pathlib import Path

from lsprotocol import types as lsp

from engine.language.document import MappingNode
from engine.lsp.outline import OutlineEntry, parse_outline
from engine.lsp.server import MachineServer, parse_uri

RUN_TEST_COMMAND = "engine.runTest"
TRUST_COMMAND = "engine.trustWorkspace"

_TEST_TIMEOUT_SECONDS = 300
_TRUST_ACTION = "Trust and run"


def list_code_lenses(server: MachineServer, params: lsp.CodeLensParams) -> list[lsp.CodeLens]:
    """Handle `textDocument/codeLens`."""
    uri = params.text_document.uri
    lenses = []
    for test in _list_tests(server, parse_uri(uri)):
        start = lsp.Position(test.node.position.line - 1, 0)
        command = lsp.Command("Run test", RUN_TEST_COMMAND, arguments=[uri, test.get_child_text("test"), start.line])
        lenses.append(lsp.CodeLens(lsp.Range(start, start), command))
    return lenses


def trust_workspace(server: MachineServer, uri: str) -> None:
    """Trust the root directory of the document at `uri` until the server exits."""
    server.files.trusted_directories.add(server.files.get_root_directory(parse_uri(uri)))
    server.schedule_check(server.files.machine_paths)


async def run_test(server: MachineServer, uri: str, name: str, line: int) -> bool:
    """Run the test `name` nearest to the 0-based `line`, show its report, and return whether it passed."""
    path = parse_uri(uri)
    test_lines = [test.node.position.line for test in _list_tests(server, path) if test.get_child_text("test") == name]
    unsaved_paths = [
        source for source in server.diagnostics.get_source_paths(path) if not server.files.is_saved(source)
    ]
    has_passed = False
    if not test_lines:
        report = f"{path.name} has no test `{name}`"
    elif unsaved_paths:
        report = f"save {unsaved_paths[0].name} to run the test"
    elif server.files.is_trusted(path) or await _request_trust(server, uri):
        has_passed, report = await _run_test_process(path, min(test_lines, key=lambda other: abs(other - 1 - line)))
    else:
        return False
    server.window_show_message(
        lsp.ShowMessageParams(lsp.MessageType.Info if has_passed else lsp.MessageType.Error, report)
    )
    return has_passed


def _list_tests(server: MachineServer, path: Path) -> list[OutlineEntry]:
    root = parse_outline(server.files.read_text(path), str(path)) if path in server.files.machine_paths else None
    if (verifies := root and root.find_child("verifies")) is None:
        return []
    cases = [verifies] if isinstance(verifies.node, MappingNode) else verifies.children
    return [case for case in cases if case.get_child_text("test")]


async def _request_trust(server: MachineServer, uri: str) -> bool:
    message = f"A test can execute the code in {server.files.get_root_directory(parse_uri(uri))}. Trust this directory?"
    actions = [lsp.MessageActionItem("Cancel"), lsp.MessageActionItem(_TRUST_ACTION)]
    params = lsp.ShowMessageRequestParams(lsp.MessageType.Warning, message, actions)
    choice = await server.window_show_message_request_async(params)
    if is_trusted := choice is not None and choice.title == _TRUST_ACTION:
        trust_workspace(server, uri)
    return is_trusted


async def _run_test_process(path: Path, line: int) -> tuple[bool, str]:
    """Run `engine test` in a process of its own, so that a tool cannot block or crash the server."""
    arguments = ["-P", "-m", "engine", "test", f"--line={line}", str(path)]
    process = await asyncio.create_subprocess_exec(
        sys.executable, *arguments, cwd=path.parent, stdout=asyncio.subprocess.PIPE, stderr=asyncio.subprocess.STDOUT
    )
    try:
        output, _ = await asyncio.wait_for(process.communicate(), _TEST_TIMEOUT_SECONDS)
    except TimeoutError:
        return False, f"the test exceeded the timeout of {_TEST_TIMEOUT_SECONDS} seconds"
    finally:
        if process.returncode is None:
            process.terminate()
    return process.returncode == 0, output.decode(errors="replace").strip()
