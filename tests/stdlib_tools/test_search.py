import os
import re
import sys
from unittest.mock import Mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine.language.values import to_json
from engine.stdlib_tools.line_search import LineSearch
from engine.stdlib_tools.search import glob, grep, list_dir

TREE = ["a.py", "b.md", ".hidden.py", "src/c.py", "src/deep/d.py", "src/e.ts", "app/[id]/f.ts", ".venv/g.py"]


def grep_locations(harness, **arguments):
    return [(match["path"], match["line"]) for match in harness.call_tool(grep, **arguments)["matches"]]


def list_names(harness, path=None):
    return [entry["name"] for entry in harness.call_tool(list_dir, path=path)["entries"]]


@pytest.mark.parametrize(
    ("pattern", "paths"),
    [
        ("*.py", ".hidden.py a.py"),
        ("**/*.py", ".hidden.py a.py src/c.py src/deep/d.py"),
        ("src/**/**/*.py", "src/c.py src/deep/d.py"),
        ("src/", "src/c.py src/deep/d.py src/e.ts"),
        ("./src/*.{py,ts}", "src/c.py src/e.ts"),
        ("*/?.py", "src/c.py"),
        ("[ab].*", "a.py b.md"),
        ("app/[id]/*", "app/[id]/f.ts"),
        ("**/.venv/*", ".venv/g.py"),
        ("src/../b.md", "b.md"),
        ("nothing/*", ""),
        ("", ""),
    ],
)
def test_glob_returns_matching_paths(harness, pattern, paths):
    harness.write_files(dict.fromkeys(TREE, ""))
    assert harness.call_tool(glob, pattern=pattern) == {"paths": paths.split()}


def test_pattern_outside_workspace_is_rejected(harness):
    harness.write_files({"a.py": ""})
    assert harness.call_tool(glob, pattern=f"{harness.root}/*.py") == {"paths": ["a.py"]}
    for pattern in ("../*", "a/../../*", "{a,..}/*", f"{harness.root.parent}/*"):
        harness.assert_permission_denied(glob, pattern=pattern)
        harness.assert_permission_denied(grep, pattern="x", glob=pattern)
    harness.assert_permission_denied(grep, pattern="x", glob="..")
    harness.assert_permission_denied(list_dir, path="..")


def test_pattern_with_too_many_alternatives_is_rejected(harness):
    assert "past the limit" in harness.assert_error(glob, pattern="{a,b}" * 100).message


def test_walk_scans_only_directories_that_can_match(harness, monkeypatch):
    harness.write_files(dict.fromkeys(TREE, ""))
    scanned = []
    scandir = os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: scanned.append(path) or scandir(path))
    harness.call_tool(glob, pattern="src/*.py")
    assert scanned == [harness.root, harness.root / "src"]


def test_dotenv_files_and_data_directory_are_excluded(harness):
    harness.write_files(dict.fromkeys([".env", "a/.Env.local", "store/db", ".engine/db", "a/kept"], "KEY"))
    everything = "{**,.env,**/.env*,store/*,.engine/*}"
    assert harness.call_tool(glob, pattern=everything) == {"paths": ["a/kept"]}
    assert grep_locations(harness, pattern="KEY", glob=everything) == [("a/kept", 1)]
    assert (list_names(harness), list_names(harness, "a")) == (["a"], ["kept"])
    harness.assert_permission_denied(list_dir, path="store")


def test_read_allowlists_filter_listings_and_searches(harness):
    harness.write_files(dict.fromkeys(TREE, "x"))
    harness.set_permissions({"read": ("**/*.py",)}, read=("src/*", "b.md"))
    assert harness.call_tool(glob, pattern="**") == {"paths": ["src/c.py"]}
    assert grep_locations(harness, pattern="x") == [("src/c.py", 1)]
    assert (list_names(harness), list_names(harness, "src")) == (["src"], ["c.py"])
    harness.assert_permission_denied(list_dir, path="app")


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX files")
def test_only_symlinks_with_allowed_targets_are_visible_and_pipes_are_not_searched(harness):
    harness.write_files({"../outside/f": "x", ".env": "x", "src/a": "x"})
    links = {"out": "../outside", "f": "../outside/f", "secret": ".env", "broken": "gone", "loop": "loop"}
    for name, target in (links | {"alias": "src/a", "lib": "src", "src/up": ".."}).items():
        (harness.root / name).symlink_to(target)
    os.mkfifo(harness.root / "pipe")
    assert harness.call_tool(glob, pattern="{**,out/*,lib/*}") == {"paths": ["alias", "lib/a", "src/a"]}
    assert grep_locations(harness, pattern="x") == [("alias", 1), ("src/a", 1)]
    assert [tuple(entry.values()) for entry in harness.call_tool(list_dir)["entries"]] == [
        ("alias", "file", 1),
        ("lib", "directory", 0),
        ("pipe", "other", 0),
        ("src", "directory", 0),
    ]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems reject such names")
def test_non_unicode_filename_is_serializable_as_json(harness):
    harness.write_files({os.fsdecode(b"caf\xe9"): "x"})
    for result in (
        harness.call_tool(glob, pattern="*"),
        harness.call_tool(grep, pattern="x"),
        harness.call_tool(list_dir),
    ):
        assert '"caf\ufffd"' in to_json(result)


def test_listing_a_file_is_an_error(harness):
    harness.write_files({"f": ""})
    assert harness.assert_error(list_dir, path="f").message.startswith("`f`: ")


@pytest.mark.parametrize(
    ("file_glob", "paths"),
    [("*.ts", "app/[id]/f.ts src/e.ts"), ("src/*.py", "src/c.py"), ("src/deep", "src/deep/d.py"), ("b.md", "b.md")],
)
def test_grep_filters_by_name_path_or_directory(harness, file_glob, paths):
    harness.write_files(dict.fromkeys(TREE, "x"))
    assert grep_locations(harness, pattern="x", glob=file_glob) == [(path, 1) for path in paths.split()]


def test_grep_handles_bom_crlf_and_legacy_bytes_and_skips_binary_files(harness):
    harness.write_files({"a": b"\xef\xbb\xbfhit\r\nmiss\r\nhit", "b": b"hit\n\0", "c": b"caf\xe9\nhit\n"})
    assert grep_locations(harness, pattern="^hit$") == [("a", 1), ("a", 3), ("c", 2)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
@pytest.mark.parametrize("filler_line_count", [0, 30_000])
def test_grep_decodes_files_with_bom(harness, encoding, filler_line_count):
    harness.write_files({"f": ("\ufeffhé\r\n" + "miss\r\n" * filler_line_count + "hé").encode(encoding)})
    assert grep_locations(harness, pattern="^hé$") == [("f", 1), ("f", filler_line_count + 2)]


def test_grep_matches_only_prefiltered_lines(harness, monkeypatch):
    harness.write_files({"f": "miss\n" * 500 + "hit\n" + "miss\n" * 500})
    search = LineSearch("hit")
    monkeypatch.setattr(search, "_regex", spy := Mock(wraps=search._regex))
    assert list(search.search_file(str(harness.root / "f"), "f")) == [(501, "hit")]
    assert spy.search.call_count == 3


def test_grep_counts_lines_across_blocks(harness):
    harness.write_files({"f": "filler\r\n" * 50_000 + "hit\r\n"})
    assert harness.call_tool(grep, pattern="hit") == {"matches": [{"path": "f", "line": 50_001, "text": "hit"}]}


@given(
    st.lists(st.text("ab ", max_size=3), max_size=5),
    st.sampled_from(["a", "^$", r"a\s+b", r"\Ab", r"a\Z", r"a(?!\s)", r"(?<!\s)b", r"a\s*+$", "[^a]b", r"\bb\b", ""])
    | st.sampled_from([r"a[^b]*", r"\s*$", r"\s", r"a\s*b|^b", r"(?s)a.*b| $"]),
)
def test_grep_matches_each_line_independently(harness, lines, pattern):
    harness.write_files({"f": "".join(f"{line}\n" for line in lines)})
    expected = [("f", number) for number, line in enumerate(lines, 1) if re.search(pattern, line)]
    assert grep_locations(harness, pattern=pattern) == expected


@pytest.mark.parametrize("pattern", ["(?r)a", r"a\s*\K"])
def test_grep_finds_every_line_with_reverse_or_reset_patterns(harness, pattern):
    harness.write_files({"f": "a\na\na\n"})
    assert grep_locations(harness, pattern=pattern) == [("f", 1), ("f", 2), ("f", 3)]


def test_catastrophic_backtracking_times_out(harness, monkeypatch):
    monkeypatch.setattr("engine.language.limits.REGEX_SECONDS", 0.05)
    harness.write_files({"f": "a" * 60 + "!"})
    assert "takes too long on `f`" in harness.assert_error(grep, pattern="(a|aa)+$").message


@pytest.mark.parametrize("pattern", ["main(", "(a{2000}){2000}", "(" * 5000, "(?au)x", "(?V0)(?V1)x"], ids=range(5))
def test_invalid_regex_is_an_error(harness, pattern):
    harness.assert_error(grep, pattern=pattern)


def test_results_over_output_limit_are_an_error(harness, small_output_limit):
    harness.write_files({f"{n:030}": "x" for n in range(50)})
    for tool, arguments in ((glob, {"pattern": "*"}), (grep, {"pattern": "x"}), (list_dir, {})):
        assert "past the limit" in harness.assert_error(tool, **arguments).message
