import pytest_asyncio

from support.editor import start_editor


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def shared_editor(tmp_path_factory):
    async with start_editor(tmp_path_factory.mktemp("workspace")) as editor:
        yield editor


@pytest_asyncio.fixture(loop_scope="module")
async def editor(shared_editor):
    """An editor on an empty, untrusted workspace. The tests of a module share one server process."""
    yield shared_editor
    for uri in list(shared_editor.texts):
        shared_editor.close_document(shared_editor.directory.from_uri(uri))
    for path in shared_editor.directory.rglob("*.*"):
        path.unlink()
    for _ in range(2):  # the second check starts after every notification that the first one caused
        await shared_editor.check_text("machine: barrier\nsteps: {compute: 1}\n", "barrier.yaml")
    shared_editor.client.diagnostics.clear()
