"""Commands under bubblewrap, on files and loopback servers that each test creates."""

import asyncio
import os
import socket
import subprocess
import sys
from pathlib import Path
from types import ModuleType

import pytest

from engine.language.nodes import SandboxGrant
from engine.stdlib_tools.processes import shell
from support.sandbox import install_fake_bubblewrap, requires_sandbox

pytestmark = requires_sandbox


@pytest.fixture(autouse=True)
def enable_sandbox(harness):
    harness.set_permissions(shell="sandbox")


def run_script(harness, script, **arguments):
    """Return the standard output of `script`, whose commands may fail."""
    return harness.call_tool(shell, command=script, check=False, **arguments)["stdout"]


def read_file(harness, name):
    return (harness.root / name).read_text()


def test_command_has_a_shell_stdin_environment_and_writable_workspace(harness):
    script = "mkdir -p a/b; cat > a/b/f; mv a c; echo $GREETING; pwd; exit 3"
    output = harness.call_tool(shell, command=script, stdin="text", env={"GREETING": "hi"}, check=False)
    assert output == {"stdout": f"hi\n{harness.root}\n", "stderr": "", "exit_code": 3}
    assert read_file(harness, "c/b/f") == "text"


def test_home_and_tmp_are_private_and_system_is_read_only(harness, tmp_path, monkeypatch):
    (tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for name in ("home/key", "sibling"):
        (tmp_path / name).write_text("marker")
    (harness.root / "link").symlink_to(tmp_path / "sibling")
    script = "cat ~/key ../sibling link; echo new > ~/key; echo a > $TMPDIR/f; cat /tmp/f; [ -w /usr ] || echo b"
    assert run_script(harness, script) == "a\nb\n"
    assert run_script(harness, "cat /tmp/f ~/key") == ""
    assert (tmp_path / "home/key").read_text() == "marker"


@pytest.mark.parametrize("name", [".env", "a/b/.ENV.local", ".envs/prod", "store/runs.db", "a/.engine/runs.db"])
@pytest.mark.parametrize("write_rule", ["allow", "deny"])
def test_private_file_is_hidden_under_each_of_its_names(harness, name, write_rule):
    harness.set_permissions(shell="sandbox", write=write_rule)
    harness.write_files({name: "marker", "public": "public"})
    (harness.root / "hard").hardlink_to(harness.root / name)
    (harness.root / "soft").symlink_to(name)
    script = f"cat public {name} hard soft; echo x > {name}; echo x > hard; rm -f {name}; mv a moved"
    assert run_script(harness, script) == "public"
    assert read_file(harness, name) == "marker"


def test_target_of_a_private_symlink_is_hidden(harness):
    harness.write_files({"production": "marker"})
    (harness.root / ".env").symlink_to("production")
    assert run_script(harness, "cat .env production") == ""


@pytest.mark.parametrize(
    "name",
    [".git/config", "a/b/.git", "a/b/m.yaml", "a/tools.py", "a/__pycache__/tools.pyc", "a/venv/lib/x.py", "app/x.py"],
)
def test_protected_file_is_readable_but_cannot_be_replaced(harness, name, monkeypatch):
    harness.write_files({name: "original", "a/venv/pyvenv.cfg": "", "a/tools.py": "original", "app/__init__.py": ""})
    harness.source_files = frozenset({harness.root / "a/b/m.yaml", harness.root / "a/tools.py"})
    monkeypatch.setitem(sys.modules, "app", module := ModuleType("app"))
    module.__file__ = str(harness.root / "app/__init__.py")
    top = Path(name).parts[0]
    script = f"cat {name}; echo x > {name}; rm -f {name}; mv {top} old; mkdir -p $(dirname {name}); echo x > {name}"
    assert run_script(harness, f"{script}; echo new > a/other.py") == "original"
    assert (read_file(harness, name), read_file(harness, "a/other.py")) == ("original", "new\n")


@pytest.mark.parametrize(
    ("script", "name"),
    [
        ("echo x > .env", ".env"),
        ("mkdir -p new/.git; touch new/.git/config new/pyvenv.cfg", "new/.git"),
        ("mkdir new; touch new/.env; chmod 100 new", "new/.env"),
        ("touch lib/tools.so", "lib/tools.so"),
        ("touch path/json.py", "path/json.py"),
        ("mkdir path/json; touch path/json/__init__.py", "path/json/__init__.py"),
        ("ln -s ../lib path/json", "path/json"),
        ("ln -sf other lib/.env", "lib/.env"),
    ],
)
def test_new_protected_path_is_quarantined(harness, monkeypatch, script, name):
    harness.write_files({"lib/tools.py": "", "path/notes.txt": ""})
    (harness.root / "lib/.env").symlink_to("missing")
    harness.source_files = frozenset({harness.root / "lib/tools.py"})
    monkeypatch.syspath_prepend(harness.root / "path")
    assert f"no command may create `{name}`" in harness.assert_error(shell, command=script).message
    assert not os.path.lexists(harness.root / name)
    assert [path.name for path in harness.data_directory.glob("quarantine/*/*")] == [f"0-{Path(name).name}"]


def test_new_protected_path_in_an_unreadable_directory_is_quarantined(harness):
    harness.set_permissions(shell="sandbox", read=("src/**",))
    assert "`new/.git`" in harness.assert_error(shell, command="mkdir -p new/.git").message


def test_workspace_that_is_the_store_is_hidden(harness):
    harness.write_files({"runs.db": "marker"})
    harness.data_directory = harness.root
    assert run_script(harness, "cat runs.db; echo end") == "end\n"


def test_read_list_hides_other_files_and_their_names(harness):
    harness.write_files({"src/a": "a", "src/.env": "x", "docs/b.md": "b", "docs/c": "x", "secret": "x", "d/e": "x"})
    harness.set_permissions(
        {"read": ("src/", "docs/", "d/")}, shell="sandbox", read=("src/**", "**/*.md"), write="deny"
    )
    assert (
        run_script(harness, "cat */* secret src/.env; ls . docs; touch f src/f") == "ba.:\ndocs\nsrc\n\ndocs:\nb.md\n"
    )
    assert not list(harness.root.rglob("f"))


def test_unreadable_file_in_a_writable_directory_is_denied(harness):
    harness.write_files({"src/a": "a", "secret": "x", "d/e": "x", "out/old": "x"})
    harness.set_permissions(shell="sandbox", read=("src/**",))
    assert run_script(harness, "cat src/a secret d/e; mv secret src; ln secret src; cat src/secret") == "a"
    harness.set_permissions(shell="sandbox", read=("src/**",), write=("out/**",))
    assert run_script(harness, "cat out/old; cp src/a out") == ""
    assert read_file(harness, "out/a") == "a"


@pytest.mark.parametrize("rule", ["deny", "ask"])
def test_workspace_is_hidden_unless_reading_is_allowed(harness, rule):
    harness.write_files({"a": "marker"})
    harness.set_permissions(shell="sandbox", read=rule)
    assert run_script(harness, "cat a; ls -A; echo end") == "end\n"


def test_write_list_limits_writes(harness):
    harness.write_files({"a.md": "", "a.txt": "", "src/a": ""})
    harness.set_permissions(shell="sandbox", write=("src/**", "build/out/", "*.md"))
    run_script(harness, "for f in a.md a.txt b.txt src/a src/b build/out/c build/d; do echo x > $f; done")
    files = (path for path in harness.root.rglob("*") if path.is_file() and path.read_text())
    assert {str(path.relative_to(harness.root)) for path in files} == {"a.md", "src/a", "src/b", "build/out/c"}


def test_grant_adds_paths_but_not_their_private_files(harness, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    harness.write_files({"../data/a": "a", "../data/.env": "x", "../other": "x", "d/b": "b", "d/c": "x", ".git/f": ""})
    (tmp_path / "alias").symlink_to("data")
    grant = SandboxGrant(read=("~/alias", "d/b"), write=(str(tmp_path / "cache"), ".git"))
    harness.set_permissions(shell="sandbox", read="deny", write="deny", sandbox=grant)
    script = "cat ~/alias/a ~/alias/.env ~/other d/*; for f in ~/alias/a ~/cache/f d/b .git/f; do echo y > $f; done"
    assert run_script(harness, script) == "ab"
    assert [read_file(harness, name) for name in ("../data/a", "../cache/f", "d/b", ".git/f")] == [
        "a",
        "y\n",
        "b",
        "y\n",
    ]


def test_called_machine_can_only_narrow_a_grant(harness):
    harness.write_files({"../data/a/f": "a", "../data/b/f": "b", "../other/f": "c"})
    script = "cat ../data/*/f ../other/f"
    callee = {"shell": "sandbox", "sandbox": SandboxGrant(read=("../data/a", "../other"))}
    for root_rules, expected in [
        ({"shell": "sandbox"}, ""),
        ({"shell": "sandbox", "sandbox": SandboxGrant(read=("../data",))}, "a"),
        ({"shell": "allow"}, "ac"),
    ]:
        harness.set_permissions(callee, **root_rules)
        assert run_script(harness, script) == expected
    harness.set_permissions({"shell": "allow"}, shell="sandbox", sandbox=SandboxGrant(read=("../data",)))
    assert run_script(harness, script) == "ab"


@pytest.mark.parametrize(("path", "reason"), [("link/a", "symlink"), (".env", "private"), ("store", "private")])
def test_unsafe_grant_is_rejected(harness, tmp_path, path, reason):
    (harness.root / "link").symlink_to(tmp_path)
    harness.set_permissions(shell="sandbox", sandbox=SandboxGrant(write=(path,)))
    assert reason in harness.assert_error(shell, "permission", command="true").message


@pytest.mark.parametrize("has_network", [False, True])
def test_loopback_server_is_reachable_only_with_network(harness, has_network):
    harness.set_permissions(shell="sandbox", sandbox=SandboxGrant(network=has_network))
    with socket.create_server(("127.0.0.1", 0)) as server:
        code = f"import socket; print(socket.socket().connect_ex({server.getsockname()}) == 0)"
        assert run_script(harness, [sys.executable, "-c", code]) == f"{has_network}\n"


def test_unix_socket_in_workspace_is_unreachable(harness, monkeypatch):
    monkeypatch.chdir(harness.root)
    with socket.create_server("service", family=socket.AF_UNIX):
        code = "import socket; print(socket.socket(socket.AF_UNIX).connect_ex('service') == 0)"
        assert run_script(harness, [sys.executable, "-c", code]) == "False\n"


def test_listed_git_works_but_cannot_read_dotenv_or_write(harness):
    harness.write_files({"a.txt": "a\n", ".env.example": "A=\n"})
    subprocess.run("git init -q && git add .", shell=True, cwd=harness.root, check=True)
    harness.write_files({"a.txt": "ab\n", ".env": "marker\n"})
    harness.set_permissions(shell=("git diff", "git grep"), write="deny")
    assert "+ab" in harness.call_tool(shell, command="git diff")["stdout"]
    assert "marker" not in run_script(harness, "git diff --no-index a.txt .env")
    run_script(harness, "git grep -O'touch created' a")
    run_script(harness, "git diff --output=created")
    assert not (harness.root / "created").exists()


def test_approved_command_under_ask_is_not_sandboxed(harness):
    harness.write_files({".env": "marker"})
    harness.set_permissions(shell="ask")
    assert run_script(harness, "cat .env") == "marker"


def test_bubblewrap_in_workspace_is_ignored(harness, monkeypatch):
    install_fake_bubblewrap(harness.root / "bin", monkeypatch, "echo sandboxed")
    assert run_script(harness, "echo real") == "real\n"


@pytest.mark.parametrize("arguments", [{"command": ["missing-program"]}, {"command": "true", "env": {"A": "\0--dir"}}])
def test_start_failure_is_an_error_even_if_unchecked(harness, arguments):
    assert "cannot start" in harness.assert_error(shell, check=False, **arguments).message


def test_too_many_mounts_is_an_error(harness, monkeypatch):
    monkeypatch.setattr("engine.language.limits.SANDBOX_MOUNTS", 3)
    harness.write_files({f".env{index}": "" for index in range(3)})
    assert "past the limit of 3" in harness.assert_error(shell, command="true").message


def test_no_process_outlives_the_command(harness):
    script = "setsid flock lock sh -c 'touch ready; sleep 30' & until [ -e ready ]; do :; done"
    run_script(harness, script)
    assert subprocess.run(["flock", "--nonblock", harness.root / "lock", "true"]).returncode == 0


def test_cancellation_kills_command_and_quarantines_its_files(harness):
    async def cancel_when_ready():
        task = asyncio.create_task(harness.start_tool(shell, command="flock lock sh -c 'touch .env; sleep 30'"))
        while not (harness.root / ".env").exists():
            await asyncio.sleep(0.005)
        task.cancel()
        await task

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(cancel_when_ready())
    assert subprocess.run(["flock", "--nonblock", harness.root / "lock", "true"]).returncode == 0
    assert not (harness.root / ".env").exists()
