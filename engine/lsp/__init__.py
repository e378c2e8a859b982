"""The language server: the checker's diagnostics and types, over the Language Server Protocol."""
