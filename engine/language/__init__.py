"""The machine language: YAML with source positions, the syntax tree, schemas, expressions and diagnostics."""
