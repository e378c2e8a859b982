from pathlib import Path

import pytest

from engine.serve.ui.write_preview import build_write_preview


def build_preview(**arguments):
    workspace = Path("workspace").resolve()
    return build_write_preview(arguments, workspace, workspace / "store", lambda text: text.replace("a\nkey", "[KEY]"))


def write_bytes(path, content):
    file = Path("workspace", path)
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(content)


def test_edit_is_compared_with_the_redacted_file():
    write_bytes("notes.txt", b"a\nkey\nold")
    assert build_preview(path="notes.txt", old="old", new="new").diff_lines[1:] == [" [KEY]", "-old", "+new"]


@pytest.mark.parametrize(
    ("path", "content"),
    [(".env", b"x"), ("store/runs.db", b"x"), ("../outside", b"x"), ("binary", b"\xff"), ("long", b"\n" * 2_000)],
    ids=["dotenv", "store", "outside", "binary", "long"],
)
def test_private_binary_or_long_file_has_no_diff(path, content):
    Path("workspace").mkdir()
    write_bytes(path, content)
    assert build_preview(path=path, content="new").diff_lines == []
