"""The standard tools. Each is a machine file, which documents and tests it, wrapping a Python function.

Snapshots store `engine.stdlib_tools.MODULE:FUNCTION` references, so the tool functions and their modules cannot be
renamed without a migration. A tool's error messages are sent to the model as observations.
"""
