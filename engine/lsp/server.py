"""The server's state, and its handlers for the life cycle of documents."""

import asyncio
from collections.abc import Iterable
from pathlib import Path

from lsprotocol import types as lsp
from pygls.lsp.server import LanguageServer
from pygls.uris import to_fs_path

from engine.language.version import VERSION
from engine.lsp.diagnostics import DiagnosticCache
from engine.lsp.workspace import Workspace, resolve_path

_DEBOUNCE_SECONDS = 0.002  # long enough to read the edits that were queued during the previous check
_WATCHED_FILES = "**/*.{yaml,yml,json,py,md,txt,j2,jinja}"


class MachineServer(LanguageServer):
    """Keeps `files` in sync with the editor, and publishes diagnostics after each change."""

    def __init__(self, files: Workspace) -> None:
        # pygls applies incremental edits to lines that it also splits at U+2028 and form feeds, unlike editors.
        super().__init__("engine", VERSION, lsp.TextDocumentSyncKind.Full)
        self.files = files
        self.diagnostics = DiagnosticCache(files)
        self._changed_paths: set[Path] = set()
        self._timer: asyncio.TimerHandle | None = None
        self.feature(lsp.INITIALIZED)(_configure_workspace)
        self.feature(lsp.TEXT_DOCUMENT_DID_OPEN)(_open_document)
        self.feature(lsp.TEXT_DOCUMENT_DID_CHANGE)(_change_document)
        self.feature(lsp.TEXT_DOCUMENT_DID_CLOSE)(_close_document)
        self.feature(lsp.TEXT_DOCUMENT_DID_SAVE)(_save_document)
        self.feature(lsp.WORKSPACE_DID_CHANGE_WATCHED_FILES)(_change_watched_files)

    def schedule_check(self, changed_paths: Iterable[Path]) -> None:
        """Publish the diagnostics that depend on `changed_paths`, once for a burst of edits."""
        self._changed_paths.update(changed_paths)
        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(_DEBOUNCE_SECONDS, self.publish_diagnostics)

    def publish_diagnostics(self) -> None:
        """Run the scheduled check now, if there is one."""
        changed_paths = self._changed_paths
        self._changed_paths = set()
        for path, diagnostics in self.diagnostics.update_results(changed_paths):
            uri = self.files.get_uri(path)
            version = self.get_document_version(uri)
            self.text_document_publish_diagnostics(lsp.PublishDiagnosticsParams(uri, diagnostics, version))

    def get_document_version(self, uri: str) -> int | None:
        """Return the version of the document at `uri`, or None if it is not open."""
        return self.workspace.get_text_document(uri).version


def parse_uri(uri: str) -> Path:
    """Return the real path of the document at `uri`. One that is not a file gets a path that does not exist."""
    return resolve_path(to_fs_path(uri) or uri)


def _configure_workspace(server: MachineServer, params: lsp.InitializedParams) -> None:
    root_uris = [directory.uri for directory in server.workspace.folders.values()] or [server.workspace.root_uri]
    server.files.root_directories = [parse_uri(uri) for uri in root_uris if uri]
    server.files.codec = server.workspace.position_codec
    capabilities = server.client_capabilities.workspace
    if capabilities and (watching := capabilities.did_change_watched_files) and watching.dynamic_registration:
        options = lsp.DidChangeWatchedFilesRegistrationOptions([lsp.FileSystemWatcher(_WATCHED_FILES)])
        registration = lsp.Registration("source-files", lsp.WORKSPACE_DID_CHANGE_WATCHED_FILES, options)
        server.client_register_capability(lsp.RegistrationParams([registration]))


def _open_document(server: MachineServer, params: lsp.DidOpenTextDocumentParams) -> None:
    _update_buffer(server, params.text_document.uri)


def _change_document(server: MachineServer, params: lsp.DidChangeTextDocumentParams) -> None:
    _update_buffer(server, params.text_document.uri)


def _update_buffer(server: MachineServer, uri: str) -> None:
    path = parse_uri(uri)
    server.files.update_buffer(path, uri, server.workspace.get_text_document(uri).source)
    server.schedule_check([path])


def _close_document(server: MachineServer, params: lsp.DidCloseTextDocumentParams) -> None:
    path = parse_uri(params.text_document.uri)
    server.files.close_buffer(path)
    server.schedule_check([path])


def _save_document(server: MachineServer, params: lsp.DidSaveTextDocumentParams) -> None:
    server.schedule_check(server.files.machine_paths)  # it may be a Python tool, or a file that was missing


def _change_watched_files(server: MachineServer, params: lsp.DidChangeWatchedFilesParams) -> None:
    server.schedule_check(server.files.machine_paths)
