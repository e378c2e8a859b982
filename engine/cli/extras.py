"""Checks that the optional dependencies of a command are installed."""

from engine.language.errors import UsageError, format_install_hint
from engine.language.extras import find_missing_module


def require_extra(name: str) -> None:
    """Raise `UsageError` unless the modules of the extra `name` are installed. None of them is imported."""
    if module := find_missing_module(name):
        reason = f"no module named {module!r}"
        raise UsageError(f"this command needs the `{name}` extra ({reason}); {format_install_hint(name)}")
