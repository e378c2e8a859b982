"""The parser that builds the syntax tree from a machine file, reporting every error in one pass."""

from engine.language.parser.machines import parse_machine

__all__ = ["parse_machine"]
