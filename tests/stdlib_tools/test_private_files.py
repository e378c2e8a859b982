import pytest

from engine.stdlib_tools.files import edit_file, read_file
from engine.stdlib_tools.search import grep


@pytest.mark.parametrize("name", [".env", "app/.env.local", ".envs/key", "store/runs.db", "../.env"])
def test_hard_link_to_a_private_file_is_private(harness, name):
    harness.write_files({name: "KEY=1", "../cache.txt": "KEY=2"})
    harness.source_files = frozenset({harness.root / "machine.yaml"})
    (harness.root / "private.txt").hardlink_to(harness.root / name)
    (harness.root / "public.txt").hardlink_to(harness.root.parent / "cache.txt")
    assert "hard link" in harness.assert_permission_denied(read_file, path="private.txt").message
    harness.assert_permission_denied(edit_file, path="private.txt", old="KEY", new="NAME")
    assert harness.call_tool(read_file, path="public.txt") == {"content": "KEY=2"}
    assert [match["path"] for match in harness.call_tool(grep, pattern="KEY")["matches"]] == ["public.txt"]
