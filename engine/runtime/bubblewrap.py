"""The bubblewrap options for everything outside the workspace, and the probe for a sandbox that works."""

import os
import shutil
import stat
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

# Neither /run nor /var: they hold the sockets of the host's services.
_SYSTEM_DIRECTORIES = tuple(
    map(Path, ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/etc", "/opt", "/nix/store"))
)
_INSTALLATION_ENTRIES = ("bin", "include", "lib", "lib64", "pyvenv.cfg")  # a prefix such as ~/.local also holds data
_PROBE_TIMEOUT_SECONDS = 30

ISOLATION_OPTIONS = ("--unshare-all", "--die-with-parent", "--cap-drop", "ALL")
KERNEL_OPTIONS = ("--proc", "/proc", "--dev", "/dev")


class SandboxUnavailableError(Exception):
    """This host cannot sandbox a command. The message says why, and how to get a sandbox."""


def find_bubblewrap(workspace: Path | None = None) -> str:
    """Return the path of a `bwrap` that has run a command. Raises `SandboxUnavailableError` if there is none."""
    if sys.platform != "linux":
        raise SandboxUnavailableError("the sandbox needs Linux with bubblewrap; use a virtual machine or WSL 2")
    # A command could plant its own `bwrap` in a directory of the workspace.
    directories = [
        directory
        for directory in map(Path, os.get_exec_path())
        if directory.is_absolute() and not (workspace and directory.resolve().is_relative_to(workspace))
    ]
    if not (executable := shutil.which("bwrap", path=os.pathsep.join(map(str, directories)))):
        raise SandboxUnavailableError("`bwrap` is not on PATH; install bubblewrap, as with `apt install bubblewrap`")
    _probe_bubblewrap(executable)
    return executable


def iter_system_options() -> Iterator[str]:
    """Yield the options that mount the system read-only, and a private /tmp."""
    for directory in _SYSTEM_DIRECTORIES:
        if directory.is_symlink():
            yield from ("--symlink", str(directory.readlink()), str(directory))
        elif directory.is_dir():
            yield from ("--ro-bind", str(directory), str(directory))
    yield from ("--tmpfs", "/tmp")


def is_system_path(path: Path) -> bool:
    """Return whether `iter_system_options` makes `path` visible."""
    return any(map(path.is_relative_to, _SYSTEM_DIRECTORIES))


def find_home_directory() -> Path | None:
    """Return the user's home directory, unless it is a system account's placeholder such as / or /usr/sbin."""
    home = Path(os.environ.get("HOME", "/")).resolve()
    is_placeholder = not home.name or home.name in ("bin", "sbin") or home in _SYSTEM_DIRECTORIES
    return home if home.is_dir() and not is_placeholder else None


def list_python_paths() -> list[Path]:
    """Return the parts of this process's Python, which tools such as uv and pyenv install in the home directory."""
    prefixes = {Path(sys.prefix), Path(sys.base_prefix)}
    executable = Path(sys.executable)
    while executable.is_symlink() and executable.exists():
        executable = Path(os.path.normpath(executable.parent / executable.readlink()))
        prefixes.add(executable.parent.parent)
    return sorted(path for prefix in prefixes for name in _INSTALLATION_ENTRIES if (path := prefix / name).exists())


@cache
def list_restricted_system_paths() -> list[Path]:
    """Return what only its owner or group may read in /etc, such as `shadow`, if this process is root."""
    paths = []
    for directory, directory_names, file_names in Path("/etc").walk() if os.geteuid() == 0 else ():
        for name in (*directory_names, *file_names):
            with suppress(OSError):
                if not (directory / name).lstat().st_mode & stat.S_IROTH:
                    paths.append(directory / name)
        directory_names[:] = [name for name in directory_names if directory / name not in paths]
    return paths


@cache  # an exception is not cached, so a server finds a sandbox that is repaired while it runs
def _probe_bubblewrap(executable: str) -> None:
    command = [executable, *ISOLATION_OPTIONS, *iter_system_options(), *KERNEL_OPTIONS, "--", "echo", "sandboxed"]
    try:
        result = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            env={"PATH": os.pathsep.join([os.defpath, *os.get_exec_path()])},
            timeout=_PROBE_TIMEOUT_SECONDS,
        )
        if result.returncode == 0 and result.stdout == "sandboxed\n":
            return
        detail = result.stderr.strip() or f"exit code {result.returncode}"
    except (OSError, subprocess.TimeoutExpired) as error:
        detail = getattr(error, "strerror", f"no result in {_PROBE_TIMEOUT_SECONDS} seconds")
    hint = "allow unprivileged user namespaces in the kernel's, AppArmor's or the container's settings"
    raise SandboxUnavailableError(f"bubblewrap cannot run a command ({detail}); {hint}")
