"""The OpenAI-compatible and AG-UI endpoints, for `engine serve` and for mounting in an application."""
