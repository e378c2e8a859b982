import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine.runtime.tool import get_standard_tool_metadata
from engine.stdlib_tools.files import edit_file, read_file, write_file

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX files")
FILE_TOOLS = [(read_file, {}), (write_file, {"content": "x"}), (edit_file, {"old": "KEY", "new": "x"})]


@pytest.mark.parametrize(
    "file_bytes", [b"a\nb\n", b"a\r\nb\r\n", b"\xef\xbb\xbfa\r\nb\n", "a\r\nb\r\n".encode("utf-16")]
)
def test_read_file_strips_bom_and_normalizes_crlf(harness, file_bytes):
    harness.write_files({"f": file_bytes})
    assert harness.call_tool(read_file, path="f") == {"content": "a\nb\n"}
    assert harness.call_tool(read_file, path="f", limit=1) == {"content": "a\n"}


@pytest.mark.parametrize(
    ("offset", "limit", "content"),
    [(0, 1, "1\n"), (1, 1, "1\n"), (2, None, "2\n3"), (3, 10**30, "3"), (10**30, None, ""), (None, 0, "")],
)
def test_offset_and_limit_count_lines(harness, offset, limit, content):
    harness.write_files({"f": "1\n2\n3"})
    assert harness.call_tool(read_file, path="f", offset=offset, limit=limit) == {"content": content}


def test_oversized_file_is_an_error_but_readable_by_line_range(harness, small_output_limit):
    harness.write_files({"f": "x" * 5000 + "\nshort\n", "wide": "é" * 600})
    assert "`offset`" in harness.assert_error(read_file, path="f").message
    assert "past the limit" in harness.assert_error(read_file, path="f", limit=1).message
    assert "past the limit" in harness.assert_error(read_file, path="wide").message
    assert harness.call_tool(read_file, path="f", offset=2) == {"content": "short\n"}


@pytest.mark.parametrize("data", [b"a\0b", b"\x89PNG\r\n", b"\xff\xfea"])
def test_binary_file_is_an_error(harness, data):
    harness.write_files({"f": data})
    assert "binary" in harness.assert_error(read_file, path="f").message
    assert "binary" in harness.assert_error(read_file, path="f", offset=2).message


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le"])
def test_edit_and_append_preserve_utf16_and_utf32(harness, encoding):
    harness.write_files({"f": "\ufeffcafé\r\nb\r\n".encode(encoding)})
    harness.call_tool(edit_file, path="f", old="é\nb", new="e\n😀")
    assert harness.call_tool(write_file, path="f", content="end", append=True)["bytes"] == len("end".encode(encoding))
    assert (harness.root / "f").read_bytes() == "\ufeffcafe\r\n😀\r\nend".encode(encoding)
    assert harness.call_tool(read_file, path="f", offset=2) == {"content": "😀\nend"}


@given(st.lists(st.text("a", max_size=3), max_size=12), st.integers(1, 14))
def test_offset_skips_exact_line_count(harness, lines, offset):
    harness.write_files({"f": "".join(f"{line}\r\n" for line in lines)})
    assert harness.call_tool(read_file, path="f", offset=offset)["content"].splitlines() == lines[offset - 1 :]


@pytest.mark.parametrize(("tool", "arguments"), [*FILE_TOOLS[1:], (write_file, {"content": "x", "append": True})])
def test_write_does_not_modify_other_hard_links(harness, tool, arguments):
    harness.write_files({"../outside": "KEY"})
    (harness.root / "link").hardlink_to(harness.root.parent / "outside")
    harness.call_tool(tool, path="link", **arguments)
    assert (harness.root.parent / "outside").read_text() == "KEY"
    assert (harness.root / "link").read_text() == ("KEYx" if "append" in arguments else "x")


@pytest.mark.parametrize("path", ["src/parsr.py", "parser.py", "lib/PARSER.py", "scr/parse.py"])
def test_missing_file_error_suggests_similar_path(harness, path):
    harness.write_files({"src/parser.py": "", "README.md": ""})
    assert (
        harness.assert_error(read_file, path=path).message == f"`{path}` does not exist; did you mean `src/parser.py`?"
    )


@pytest.mark.parametrize("rule", ["deny", "ask", ("docs/**",)])
def test_suggestion_does_not_reveal_unreadable_paths(harness, rule):
    harness.write_files({"plans.txt": ""})
    harness.set_permissions(read=rule)
    assert harness.assert_error(edit_file, path="plan.txt", old="a", new="b").message == "`plan.txt` does not exist"


@posix_only
@pytest.mark.parametrize(("tool", "arguments"), [*FILE_TOOLS, (write_file, {"content": "x", "append": True})])
def test_non_regular_file_is_an_error_and_does_not_block(harness, tool, arguments):
    os.mkfifo(harness.root / "pipe")
    (harness.root / "loop").symlink_to("loop")
    harness.write_files({"directory/file": ""})
    assert "pipe, socket or device" in harness.assert_error(tool, path="pipe", **arguments).message
    assert "a directory" in harness.assert_error(tool, path="directory", **arguments).message
    for path in ("", "a\0b", "x" * 5000, "directory/file/below", "loop/x"):
        harness.assert_error(tool, path=path, **arguments)


@pytest.mark.parametrize(("tool", "arguments"), FILE_TOOLS)
@pytest.mark.parametrize(
    "path", ["../x", "a/../../x", ".env", ".ENV.local", "a/b/.envrc", ".envs/x", "store/db", "STORE/db", "a/.engine/db"]
)
def test_outside_and_private_paths_are_rejected(harness, tool, arguments, path):
    harness.assert_permission_denied(tool, path=path, **arguments)


@posix_only
@pytest.mark.parametrize(("tool", "arguments"), FILE_TOOLS)
def test_symlinks_are_resolved_before_permission_checks(harness, tool, arguments):
    harness.write_files({"../outside/f": "KEY", ".env": "KEY", "store/db": "KEY", "plain": "KEY"})
    links = {
        "out": "../outside",
        "secret": ".env",
        "db": "store/db",
        "new": "../new",
        ".env.x": "plain",
        "loop": "loop",
    }
    for name, target in links.items():
        (harness.root / name).symlink_to(target)
    for path in ("out/f", "secret", "db", "new", ".env.x"):
        harness.assert_permission_denied(tool, path=path, **arguments)
    with pytest.raises(Exception, match=r"not a valid path|outside"):
        harness.call_tool(tool, path="loop/../out/f", **arguments)


def test_absolute_paths_are_allowed_only_inside_workspace(harness):
    assert harness.call_tool(write_file, path=str(harness.root / "a/b"), content="é") == {"path": "a/b", "bytes": 2}
    harness.assert_permission_denied(read_file, path=f"{harness.root}2/a")


def test_git_directory_and_machine_sources_are_read_only(harness):
    harness.write_files({".git/config": "a", "m.yaml": "a", "sub/.git": "a", ".gitignore": "a"})
    harness.source_files = frozenset({harness.root / "m.yaml"})
    for path in (".git/config", "m.yaml", "sub/.git"):
        assert harness.call_tool(read_file, path=path) == {"content": "a"}
        harness.assert_permission_denied(edit_file, path=path, old="a", new="b")
    for path in (".GIT/hooks/x", "M.yaml", "__pycache__/tools.cpython-311.pyc"):
        harness.assert_permission_denied(write_file, path=path, content="")
    harness.call_tool(write_file, path=".gitignore", content="")


def test_every_write_allowlist_must_match(harness):
    harness.set_permissions({"write": ("**/*.{md,txt}",)}, write=("out/**", "top.md"))
    for path in ("out/a.md", "out/.cache/deep/a.txt", "./top.md"):
        harness.call_tool(write_file, path=path, content="")
    for path in ("out/a.py", "outer/a.md", "out/../a.md", "sub/top.md", "out"):
        assert "`write` list" in harness.assert_permission_denied(write_file, path=path, content="").message


@posix_only
def test_allowlist_applies_to_symlink_target(harness):
    harness.write_files({"out/a": "", "src/a": ""})
    (harness.root / "out/link").symlink_to("../src")
    harness.set_permissions(write=("out/**",))
    harness.assert_permission_denied(write_file, path="out/link/a", content="")


def test_write_file_is_idempotent_unless_appending(harness):
    for append in (None, None, True):
        harness.call_tool(write_file, path="f", content="a\r\n", append=append)
    assert (harness.root / "f").read_bytes() == b"a\r\na\r\n"
    assert get_standard_tool_metadata(write_file).idempotent({"append": None})
    assert not get_standard_tool_metadata(write_file).idempotent({"append": True})


@posix_only
def test_write_is_atomic_and_preserves_mode(harness):
    harness.write_files({"run.sh": "old"})
    (harness.root / "run.sh").chmod(0o750)
    with (harness.root / "run.sh").open() as reader:
        harness.call_tool(write_file, path="run.sh", content="new")
        assert reader.read() == "old"
    harness.call_tool(edit_file, path="run.sh", old="new", new="newer")
    assert [(path.name, path.stat().st_mode & 0o777) for path in harness.root.iterdir()] == [("run.sh", 0o750)]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (b"\xef\xbb\xbfa\r\nb\r\nc", b"\xef\xbb\xbfx\r\ny\r\nz\r\nc"),
        (b"caf\xe9\na\r\nb\nc\r\n", b"caf\xe9\nx\ny\nz\nc\r\n"),
    ],
)
def test_edit_preserves_all_other_bytes(harness, before, after):
    harness.write_files({"f": before})
    assert harness.call_tool(edit_file, path="f", old="a\nb", new="x\ny\nz") == {"path": "f"}
    assert (harness.root / "f").read_bytes() == after


@given(*[st.text("aé\n", max_size=6)] * 5)
def test_edit_treats_crlf_as_lf(harness, head, left, right, tail, new):
    harness.write_files({"f": f"\n{head}{left}OLD{right}{tail}".replace("\n", "\r\n")})
    harness.call_tool(edit_file, path="f", old=f"{left}OLD{right}", new=new)
    assert (harness.root / "f").read_bytes().decode() == f"\n{head}{new}{tail}".replace("\n", "\r\n")


def test_edit_requires_exactly_one_match(harness):
    harness.write_files({"f": "aaa\nb\nb\n"})
    assert "is not in" in harness.assert_error(edit_file, path="f", old="z", new="").message
    assert "line 2 and again on line 3" in harness.assert_error(edit_file, path="f", old="b", new="").message
    assert "not unique" in harness.assert_error(edit_file, path="f", old="aa", new="").message
    assert (harness.root / "f").read_text() == "aaa\nb\nb\n"


def test_concurrent_edits_are_all_applied(harness):
    harness.write_files({"f": "".join(f"<{n}>" for n in range(40))})
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: harness.call_tool(edit_file, path="f", old=f"<{n}>", new="."), range(40)))
    assert (harness.root / "f").read_text() == "." * 40
