"""Importing modules from a tool's directory without putting that directory on `sys.path`.

Each directory becomes a private package. Its modules get an `__import__` of their own, which resolves `import utils` to
the sibling file. No other code can import from the directory by a top-level name.
"""

import builtins
import hashlib
import importlib
import importlib.abc
import importlib.util
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cache, partial
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

_PACKAGE_PREFIX = "_engine_tools_"

_package_directories: dict[str, Path] = {}  # by the name of the private package
_private_modules: dict[Path, str] = {}  # module names, by resolved file
# At exit Python clears the globals only of modules that are still referenced, which flushes the files that they opened.
_executed_modules: dict[str, ModuleType] = {}
_private_stems: set[str] = set()  # the last segments of those names
_explicit_files: dict[str, Path] = {}  # by module name, for files that no import statement can name
_tool_directories: set[Path] = set()


def find_import_root(directory: Path) -> Path:
    """Return the closest directory, from `directory` upwards, that is not a regular package."""
    while directory.name.isidentifier() and (directory / "__init__.py").is_file():
        directory = directory.parent
    return directory


def add_tool_directory(directory: Path) -> None:
    """Let the modules in `directory` import each other by bare name, as scripts do, even if it is a package."""
    _tool_directories.add(directory)


def list_search_directories(directory: Path, root: Path) -> list[Path]:
    """Return the directories in which a module in `directory`, imported from `root`, looks up a top-level name."""
    return [directory, root] if directory != root and directory in _tool_directories else [root]


def is_installed(name: str) -> bool:
    """Return whether the top-level `name` is a standard or installed module, which no sibling file shadows."""
    if name in sys.stdlib_module_names or name in ("engine", "__main__"):
        return True
    spec = PathFinder.find_spec(name, [entry for entry in sys.path if str(entry).endswith("-packages")])
    return bool(spec and spec.origin)


def qualify_name(name: str, directory: Path) -> str:
    """Return the importable name of the module `name` in `directory`."""
    root = find_import_root(directory)
    package_name = _PACKAGE_PREFIX + hashlib.sha256(bytes(root)).hexdigest()[:12]
    _package_directories[package_name] = root
    if _ToolModuleFinder not in sys.meta_path:
        sys.meta_path.insert(0, _ToolModuleFinder)
    return ".".join([package_name, *directory.relative_to(root).parts, name])


def resolve_name(name: str, directories: Sequence[Path]) -> str:
    """Return the importable name of the top-level module `name`, for code that searches `directories`."""
    if not is_installed(name):
        for directory in directories:
            spec = PathFinder.find_spec(name, [str(directory)])
            if spec and (spec.origin or not _is_global_module(name)):  # a plain directory yields to a real module
                return qualify_name(name, directory)
    return name


def find_loaded_module(path: Path) -> ModuleType | None:
    """Return the module that was imported from the resolved `path`, under any name."""
    if module := sys.modules.get(_private_modules.get(path, "")):
        return module
    for name, module in sys.modules.copy().items():
        if not name.startswith(_PACKAGE_PREFIX) and isinstance(module, ModuleType):
            with suppress(OSError, AttributeError):  # a cffi library claims to be a module, but has no `__dict__`
                file = object.__getattribute__(module, "__dict__").get("__file__")  # does not trigger a `LazyLoader`
                if type(file) is str and file.endswith(path.name) and path.samefile(file):
                    return module
    return None


def is_host_module(path: Path) -> bool:
    """Return whether the file at `path` is imported under a name of the host application."""
    module = find_loaded_module(path.resolve())
    return module is not None and not module.__name__.startswith(_PACKAGE_PREFIX)


def import_file(path: Path) -> ModuleType:
    """Return the module of the resolved `path`, even if its name has a dot or is also the name of a package."""
    if "." not in path.stem and not (path.with_suffix("") / "__init__.py").is_file():
        return importlib.import_module(qualify_name(path.stem, path.parent))
    name = qualify_name(path.name.replace(".", "-"), path.parent)
    _explicit_files[name] = path
    return importlib.import_module(name)


def invalidate_directories(directories: Iterable[Path]) -> None:
    """Discard the import system's cached listings of `directories`, which can miss a new file."""
    for directory in directories:
        sys.path_importer_cache.pop(str(directory), None)


def _is_global_module(name: str) -> bool:
    with suppress(ValueError):  # imported, without a spec
        spec = importlib.util.find_spec(name)
        return bool(spec and spec.origin)
    return True


class _ToolModuleFinder:
    """Finds the private packages and their modules, and gives a file that is already imported no second module."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        parent_name, _, stem = name.rpartition(".")
        if name in _package_directories:
            package_spec = ModuleSpec(name, None, is_package=True)
            package_spec.submodule_search_locations = [str(_package_directories[name])]
            return package_spec
        root = _package_directories.get(name.partition(".")[0])
        if target or not (root or stem in _private_stems):
            return None
        if name in _explicit_files:
            spec = importlib.util.spec_from_file_location(name, _explicit_files[name])
        else:
            spec = PathFinder.find_spec(name, path)
        if not spec or not spec.origin:
            return None
        file = Path(spec.origin).resolve()
        if module := find_loaded_module(file) if root else sys.modules.get(_private_modules.get(file, "")):
            return ModuleSpec(name, _AliasLoader(lambda: module))
        if parent_name and (real_parent_name := sys.modules[parent_name].__name__) != parent_name:
            return ModuleSpec(name, _AliasLoader(partial(importlib.import_module, f"{real_parent_name}.{stem}")))
        if not root:
            return None
        if parent_name in _package_directories and _is_on_sys_path(stem, file):
            return ModuleSpec(name, _AliasLoader(partial(importlib.import_module, stem)))
        if isinstance(spec.loader, SourceFileLoader):
            spec.loader = _ToolModuleLoader(name, spec.origin)
        _private_modules[file] = name
        _private_stems.add(stem)
        return spec


def _is_on_sys_path(name: str, file: Path) -> bool:
    """Return whether the host application's `import name` would load `file`."""
    spec = None if name in sys.modules or name in sys.builtin_module_names else PathFinder.find_spec(name)
    return bool(spec and spec.origin and os.path.realpath(spec.origin) == str(file))


class _AliasLoader(importlib.abc.Loader):
    def __init__(self, get_module: Callable[[], ModuleType]) -> None:
        self._get_module = get_module

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        del sys.modules[name]  # a circular import must not find the placeholder
        sys.modules[name] = self._get_module()


class _ToolModuleLoader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        # Cached bytecode is validated by whole seconds and size, so it can miss an edit.
        return self.source_to_code(self.get_data(self.path), self.path)

    def exec_module(self, module: ModuleType) -> None:
        root = _package_directories[self.name.partition(".")[0]]
        directories = list_search_directories(Path(self.path).parent, root)
        resolve_top_level = cache(partial(resolve_name, directories=directories))
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": partial(_import_module, resolve_top_level)}
        _executed_modules[module.__name__] = module
        super().exec_module(module)


def _import_module(
    resolve_top_level: Callable[[str], str],
    /,
    name: str,
    globals: Any = None,
    locals: Any = None,
    fromlist: Sequence[str] | None = (),
    level: int = 0,
) -> ModuleType:
    top_level, dot, submodule = name.partition(".")
    if level or (resolved_name := resolve_top_level(top_level)) == top_level:
        return builtins.__import__(name, globals, locals, fromlist, level)
    module = builtins.__import__(resolved_name + dot + submodule, globals, locals, fromlist)
    return module if fromlist else sys.modules[resolved_name]
