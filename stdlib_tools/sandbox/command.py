"""One command in the sandbox: its bubblewrap invocation, and the checks after it exits."""

import json
import os
import shutil
import stat
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path

from engine.language import limits
from engine.language.diagnostics import format_names
from engine.language.errors import EngineError
from engine.runtime import bubblewrap
from engine.runtime.data_directory import ensure_data_directory
from engine.runtime.tool import ToolContext

from ..output_limits import replace_surrogates
from ..private_files import iter_external_private_paths
from .policy import SandboxPolicy, create_output_directories, derive_policy
from .scanner import MountKind, WorkspaceScanner

_EXIT_TIMEOUT_SECONDS = 5.0
_EXIT_POLL_SECONDS = 0.0005


class SandboxedCommand:
    """The sandbox for one call in `context`. Call `prepare`, run its result, then call `close`. Both block."""

    def __init__(self, context: ToolContext, executable: str) -> None:
        self.inherited_fds: list[int] = []
        self.has_started = False  # known after `close`: false if bubblewrap could not execute the command
        self._context = context
        self._executable = executable
        self._resources = ExitStack()
        self._lock = threading.Lock()  # after a cancellation, `close` waits for the thread of `prepare`
        self._scanner: WorkspaceScanner | None = None

    def prepare(self, command: str | list[str], environment: Mapping[str, str]) -> list[str]:
        """Return the argument vector that runs `command` with `environment`. It needs `inherited_fds`."""
        with self._lock:
            return self._build_arguments(command, environment)

    def _build_arguments(self, command: str | list[str], environment: Mapping[str, str]) -> list[str]:
        context = self._context
        policy = derive_policy(context)
        create_output_directories(context, policy)
        if policy.write_rule == () and context.data_directory.is_relative_to(context.workspace):
            ensure_data_directory(context.data_directory)  # only an existing path can be hidden
        scanner = WorkspaceScanner(context, policy)
        scanner.find_mounts()
        if len(scanner.mounts) > limits.SANDBOX_MOUNTS:
            reason = f"the sandbox needs {len(scanner.mounts):,} mounts, past the limit of {limits.SANDBOX_MOUNTS:,}"
            hint = "in `read` and `write`, list whole directories, such as `src/**`, or use a smaller workspace"
            raise EngineError("tool", f"{reason}; {hint}")
        self._directory = Path(self._resources.enter_context(tempfile.TemporaryDirectory(prefix="engine-sandbox-")))
        (self._directory / "empty").touch(0o444)
        (self._directory / "denied").touch(0)
        options = [*bubblewrap.ISOLATION_OPTIONS, *self._iter_filesystem_options(policy, scanner)]
        if policy.has_network:
            options.append("--share-net")
        # As its own environment, a variable such as LD_PRELOAD would affect bubblewrap outside the sandbox.
        for name, value in {**environment, "TMPDIR": "/tmp"}.items():
            options += ["--setenv", name, value]
        if any("\0" in option for option in options):
            raise EngineError("tool", "the command cannot start: `env` contains a null character")
        # Unlike a command line, an unnamed file does not show a secret to other users.
        options_file = self._resources.enter_context(tempfile.TemporaryFile(buffering=0))  # noqa: SIM115
        options_file.write(os.fsencode("\0".join(options) + "\0"))
        options_file.seek(0)
        self._status_file = self._resources.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self.inherited_fds = [options_file.fileno(), self._status_file.fileno()]
        self._scanner = scanner
        return [
            *(self._executable, "--args", str(options_file.fileno())),
            *("--json-status-fd", str(self._status_file.fileno()), "--chdir", str(context.workspace), "--"),
            *(["/bin/sh", "-c", command] if isinstance(command, str) else command),
        ]

    def close(self) -> str | None:
        """Quarantine the protected paths that the command created, and return a message about them, if any.

        A mount protects only a path that exists, so this is what stops a new `.env` or `.git`.
        """
        with self._lock, self._resources:
            if not self._scanner:
                return None
            self._status_file.seek(0)
            status = {key: value for line in self._status_file for key, value in _parse_status(line).items()}
        self.has_started = "exit-code" in status
        if "child-pid" in status:
            _wait_for_exit(status["child-pid"])
        created_paths = self._scanner.find_created_paths() if self._scanner.has_writable_directory else []
        return _quarantine_paths(created_paths, self._context) if created_paths else None

    def _iter_filesystem_options(self, policy: SandboxPolicy, scanner: WorkspaceScanner) -> Iterator[str]:
        yield from bubblewrap.iter_system_options()
        roots = scanner.roots
        home = bubblewrap.find_home_directory()
        if home:
            yield from ("--tmpfs", str(home))

        def is_scanned(path: Path) -> bool:
            return any(map(path.is_relative_to, roots))

        def is_system_path(path: Path) -> bool:
            return bubblewrap.is_system_path(path) and not (home and path.is_relative_to(home))

        resolver_paths = [Path("/etc/resolv.conf").resolve()] if policy.has_network else []
        for path in (*bubblewrap.list_python_paths(), *resolver_paths):
            if not (is_scanned(path) or is_scanned(path.resolve()) or is_system_path(path)):
                yield from ("--ro-bind-try", str(path), str(path))
        for alias, target in policy.aliases.items():
            if not (is_scanned(alias) or is_system_path(alias) or not policy.aliases.keys().isdisjoint(alias.parents)):
                yield from ("--symlink", str(target), str(alias))
        mounts = dict(scanner.mounts)
        context = self._context
        private_paths = [context.data_directory, *iter_external_private_paths(context)]
        private_paths += [directory / ".env" for directory in context.workspace.parents]
        for path in (*map(Path.resolve, private_paths), *bubblewrap.list_restricted_system_paths()):
            if is_system_path(path) and not is_scanned(path) and os.path.exists(path):  # noqa: PTH110 (never raises)
                mounts[str(path)] = "sparse" if path.is_dir() else "denied"
        yield from self._iter_mount_options(mounts)
        yield from bubblewrap.KERNEL_OPTIONS
        yield from ("--remount-ro", "/")

    def _iter_mount_options(self, mounts: Mapping[str, MountKind]) -> Iterator[str]:
        for path, kind in sorted(mounts.items()):  # a directory sorts before its entries
            match kind:
                case "write" | "read":
                    yield from ("--bind" if kind == "write" else "--ro-bind", path, path)
                case "empty" | "denied":
                    yield from ("--ro-bind", str(self._directory / kind), path)
                case "sparse":
                    yield from ("--tmpfs", path)
                case "symlink":
                    yield from ("--symlink", str(Path(path).readlink()), path)
        for path, kind in mounts.items():
            if kind == "sparse":
                yield from ("--remount-ro", path)


def _parse_status(line: bytes) -> dict[str, int]:
    with suppress(ValueError):  # bubblewrap was killed while it wrote
        return dict(json.loads(line))
    return {}


def _wait_for_exit(pid: int) -> None:
    """Wait for the sandbox's first process, which outlives bubblewrap until every other process has been killed."""
    deadline = time.monotonic() + _EXIT_TIMEOUT_SECONDS
    with suppress(OSError):
        while time.monotonic() < deadline:
            if Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2].startswith(b"Z"):
                return
            time.sleep(_EXIT_POLL_SECONDS)


def _quarantine_paths(paths: list[Path], context: ToolContext) -> str:
    """Move `paths` into the run store. They are not deleted, because another program may have created them."""
    parent = ensure_data_directory(context.data_directory) / "quarantine"
    parent.mkdir(exist_ok=True)
    directory = Path(tempfile.mkdtemp(dir=parent, prefix=""))
    names, failures = [], ""
    for index, path in enumerate(paths):
        names.append(replace_surrogates(os.path.relpath(path, context.workspace)))
        try:
            for entry in (path.parent, path):
                if entry.is_dir(follow_symlinks=False) and not os.access(entry, os.W_OK):
                    entry.chmod(entry.stat().st_mode | stat.S_IRWXU)
            shutil.move(path, directory / f"{index}-{path.name[:50]}")
        except OSError as error:
            failures += f"; remove `{names[-1]}` yourself, because it cannot be moved: {error.strerror}"
    destination = f"`quarantine/{directory.name}` in the run store"
    return f"the command ran, but no command may create {format_names(names)}; moved to {destination}{failures}"
