"""The files that this Python process may execute. Writing one would turn the `write` capability into code execution."""

import os
import site
import sys
from functools import cache, cached_property
from importlib.machinery import all_suffixes
from pathlib import Path
from types import ModuleType

_MODULE_SUFFIXES = (*all_suffixes(), ".pth")


def is_module_name(name: str) -> bool:
    """Return whether Python could execute a file with this name or path during an import."""
    return name.casefold().endswith(_MODULE_SUFFIXES)


def get_module_source(path: Path) -> Path:
    """Return the `.py` file of the module that `path` would provide, or `path` if Python would not import it."""
    return path.with_name(path.name.partition(".")[0] + ".py") if is_module_name(path.name) else path


def get_protection_reason(path: Path, workspace: Path) -> str | None:
    """Return why the resolved `path` in `workspace` must not be written, or None if Python does not execute it."""
    environment = PythonEnvironment()
    # An installation that contains the workspace, as /usr may, does not protect all of it.
    for directory in (parent for parent in path.parents if parent.is_relative_to(workspace)):
        if environment.is_installation(str(directory)) or (directory / "pyvenv.cfg").is_file():
            return "it is in a Python environment"
    return environment.get_module_reason(path) if is_module_name(path.name) else None


class PythonEnvironment:
    """A snapshot of this process's installation, `sys.path` and imported modules. Arguments are resolved paths."""

    def is_installation(self, directory: str) -> bool:
        """Return whether `directory` is the base installation or the user's site directory."""
        return directory.casefold() in self._installations

    def is_imported_package(self, directory: str) -> bool:
        """Return whether this process has imported `directory` as a package."""
        return directory.casefold() in self._packages

    def may_contain_modules(self, directory: str) -> bool:
        """Return whether `get_module_reason` could protect a file directly in `directory`."""
        key = directory.casefold()
        return (
            key in self._module_directories
            or not self._import_directories.isdisjoint((key, key.rpartition(os.sep)[0]))
            or (key + os.sep).startswith(self._package_prefixes)
        )

    def get_module_reason(self, path: Path) -> str | None:
        """Return why the module file at `path` must not be written, or None if this process would not import it."""
        source = Path(str(get_module_source(path)).casefold())
        if str(source) in self._module_files or str(source).startswith(self._package_prefixes):
            return "this process has imported it, or its package"
        # A top-level module or package could satisfy any library's optional import.
        if str(source.parent.parent if source.name == "__init__.py" else source.parent) in self._import_directories:
            return "it would be a module on this process's `sys.path`; write it in a subdirectory"
        return None

    @cached_property
    def _installations(self) -> set[str]:
        return {os.path.realpath(name).casefold() for name in (sys.base_prefix, site.getusersitepackages())}

    @cached_property
    def _import_directories(self) -> set[str]:
        return {os.path.realpath(entry).casefold() for entry in sys.path}

    @cached_property
    def _module_files(self) -> set[str]:
        # A cffi library passes `isinstance`, but has no `__dict__`.
        modules = (module for module in sys.modules.copy().values() if issubclass(type(module), ModuleType))
        files = (object.__getattribute__(module, "__dict__").get("__file__") for module in modules)
        return {_resolve_module_file(file) for file in files if type(file) is str}

    @cached_property
    def _module_directories(self) -> set[str]:
        return {file.rpartition(os.sep)[0] for file in self._module_files}

    @cached_property
    def _packages(self) -> set[str]:
        return {file.rpartition(os.sep)[0] for file in self._module_files if file.endswith(f"{os.sep}__init__.py")}

    @cached_property
    def _package_prefixes(self) -> tuple[str, ...]:
        return tuple(package + os.sep for package in self._packages)


@cache
def _resolve_module_file(file: str) -> str:
    return os.path.realpath(file).casefold()
