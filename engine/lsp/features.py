"""Registers the handler of each request."""

from lsprotocol import types as lsp

from engine.lsp import commands, completion, navigation, quick_fixes
from engine.lsp.server import MachineServer
from engine.lsp.workspace import Workspace


def create_server(workspace: Workspace) -> MachineServer:
    """Return a server for `workspace` with every capability."""
    server = MachineServer(workspace)
    completion_options = lsp.CompletionOptions(trigger_characters=completion.TRIGGER_CHARACTERS)
    action_options = lsp.CodeActionOptions(code_action_kinds=[lsp.CodeActionKind.QuickFix])
    server.feature(lsp.TEXT_DOCUMENT_COMPLETION, completion_options)(completion.complete_word)
    server.feature(lsp.TEXT_DOCUMENT_HOVER)(completion.describe_word)
    server.feature(lsp.TEXT_DOCUMENT_DEFINITION)(navigation.find_definition)
    server.feature(lsp.TEXT_DOCUMENT_REFERENCES)(navigation.find_references)
    server.feature(lsp.TEXT_DOCUMENT_PREPARE_RENAME)(navigation.prepare_rename)
    server.feature(lsp.TEXT_DOCUMENT_RENAME)(navigation.rename_symbol)
    server.feature(lsp.TEXT_DOCUMENT_CODE_ACTION, action_options)(quick_fixes.list_code_actions)
    server.feature(lsp.TEXT_DOCUMENT_CODE_LENS)(commands.list_code_lenses)
    server.command(commands.RUN_TEST_COMMAND)(commands.run_test)
    server.command(commands.TRUST_COMMAND)(commands.trust_workspace)
    return server
