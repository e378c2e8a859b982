"""Times `engine lsp` from the client's side: from an edit to its diagnostics, and a completion request."""

import asyncio
import statistics
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import yaml
from check_speed import SHAPES
from lsprotocol import types as lsp
from pygls.lsp.client import LanguageClient

STEP_COUNT = 200
DEFAULT_EDIT_COUNT = 50


class UnaliasedDumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True


async def time_edits(client: LanguageClient, queue: asyncio.Queue, uri: str, text: str, edit_count: int) -> str:
    """Alternately introduce and correct a typo in a new last step, and return a row of the table."""
    client.text_document_did_open(lsp.DidOpenTextDocumentParams(lsp.TextDocumentItem(uri, "yaml", 0, text)))
    await queue.get()
    diagnostic_seconds = []
    completion_seconds = []
    for version in range(1, edit_count + 1):
        line = f'- ask: "{version} {{{{ input.{"questoin" if version % 2 else "question"} }}}}"'
        document = lsp.VersionedTextDocumentIdentifier(version=version, uri=uri)
        change = lsp.TextDocumentContentChangeWholeDocument(f"{text}{line}\n")
        start_time = time.perf_counter()
        client.text_document_did_change(lsp.DidChangeTextDocumentParams(document, [change]))
        errors = [item for item in (await queue.get()).diagnostics if item.severity == lsp.DiagnosticSeverity.Error]
        diagnostic_seconds.append(time.perf_counter() - start_time)
        assert len(errors) == version % 2, errors
        position = lsp.Position(text.count("\n"), line.index(".") + 1)
        start_time = time.perf_counter()
        items = await client.text_document_completion_async(
            lsp.CompletionParams(lsp.TextDocumentIdentifier(uri), position)
        )
        completion_seconds.append(time.perf_counter() - start_time)
        assert [item.label for item in items] == ["question"]
    percentile_95 = statistics.quantiles(diagnostic_seconds, n=20, method="inclusive")[-1]
    cells = statistics.median(diagnostic_seconds), percentile_95, statistics.median(completion_seconds)
    return " | ".join(f"{seconds * 1000:.0f} ms" for seconds in cells)


async def run_benchmark(directory: Path, edit_count: int) -> None:
    client = LanguageClient("benchmark", "1")
    queue: asyncio.Queue = asyncio.Queue()
    client.feature(lsp.TEXT_DOCUMENT_PUBLISH_DIAGNOSTICS)(lambda params: queue.put_nowait(params))
    await client.start_io(sys.executable, "-m", "engine", "lsp")
    await client.initialize_async(lsp.InitializeParams(lsp.ClientCapabilities(), root_uri=directory.as_uri()))
    client.initialized(lsp.InitializedParams())
    print("| Steps | Diagnostics, median | 95th percentile | Completion, median |\n|---|---|---|---|")
    for index, (name, build_machine) in enumerate(SHAPES.items()):
        machine = {"machine": "large", "inputs": {"question": "string"}} | build_machine(STEP_COUNT)
        text = yaml.dump(machine, Dumper=UnaliasedDumper)  # sorted, so `steps` is the last key
        uri = (directory / f"large{index}.yaml").as_uri()
        print(f"| {name} | {await time_edits(client, queue, uri, text, edit_count)} |")
    await client.shutdown_async(None)
    client.exit(None)
    await client.stop()


if __name__ == "__main__":
    with TemporaryDirectory() as temporary_directory:
        asyncio.run(run_benchmark(Path(temporary_directory), int(sys.argv[1]) if sys.argv[1:] else DEFAULT_EDIT_COUNT))
