"""An editor for the tests of the language server, on pytest-lsp's client."""

import asyncio
import sys
from contextlib import asynccontextmanager

import pytest_lsp
from lsprotocol import types as lsp

CURSOR = "‸"
TIMEOUT_SECONDS = 60


class Editor:
    """Opens and edits the files in `directory`. In a text, `CURSOR` marks the position for the next request."""

    def __init__(self, client, directory):
        self.client = client
        self.directory = directory
        self.texts = {}
        self.version = 0
        self.document = self.position = None

    def get_uri(self, name):
        return (self.directory / name).as_uri()

    def write_file(self, name, text):
        (self.directory / name).parent.mkdir(exist_ok=True)
        (self.directory / name).write_text(text, encoding="utf-8")

    def set_text(self, text, name="main.yaml"):
        lines = text.partition(CURSOR)[0].split("\n")
        self.position = lsp.Position(len(lines) - 1, len(lines[-1].encode("utf-16-le")) // 2)
        self.document = lsp.TextDocumentIdentifier(uri := self.get_uri(name))
        text = text.replace(CURSOR, "")
        self.version += 1
        if uri in self.texts:
            document = lsp.VersionedTextDocumentIdentifier(version=self.version, uri=uri)
            change = lsp.TextDocumentContentChangeWholeDocument(text)
            self.client.text_document_did_change(lsp.DidChangeTextDocumentParams(document, [change]))
        else:
            item = lsp.TextDocumentItem(uri, "yaml", self.version, text)
            self.client.text_document_did_open(lsp.DidOpenTextDocumentParams(item))
        self.texts[uri] = text

    def close_document(self, name):
        del self.texts[uri := self.get_uri(name)]
        self.client.text_document_did_close(lsp.DidCloseTextDocumentParams(lsp.TextDocumentIdentifier(uri)))

    async def wait_for_diagnostics(self, name="main.yaml"):
        uri = self.get_uri(name)
        self.client.diagnostics.pop(uri, None)
        async with asyncio.timeout(TIMEOUT_SECONDS):
            while uri not in self.client.diagnostics:
                await self.client.wait_for_notification(lsp.TEXT_DOCUMENT_PUBLISH_DIAGNOSTICS)
        return list(self.client.diagnostics[uri])

    async def check_text(self, text, name="main.yaml"):
        self.set_text(text, name)
        return await self.wait_for_diagnostics(name)

    def apply_edits(self, uri, edits):
        text = self.texts.get(uri) or self.directory.from_uri(uri).read_text(encoding="utf-8")
        lines = [line.encode("utf-16-le") for line in text.split("\n")]
        for edit in sorted(edits, key=lambda edit: edit.range.start, reverse=True):
            start, end = edit.range.start, edit.range.end
            line = lines[start.line]
            lines[start.line] = (
                line[: 2 * start.character] + edit.new_text.encode("utf-16-le") + line[2 * end.character :]
            )
        return "\n".join(line.decode("utf-16-le") for line in lines)


@asynccontextmanager
async def start_editor(directory, *arguments):
    config = pytest_lsp.ClientServerConfig([sys.executable, "-m", "engine", "lsp", *map(str, arguments)])
    client = await config.start()
    capabilities = pytest_lsp.client_capabilities("visual-studio-code")
    capabilities.workspace.did_change_watched_files = None
    await client.initialize_session(lsp.InitializeParams(capabilities, root_uri=directory.as_uri()))
    try:
        yield Editor(client, directory)
    finally:
        await client.shutdown_session()
        await client.stop()
