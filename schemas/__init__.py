"""The JSON Schema of machine files, for editors."""
