"""Distributed execution on Temporal: the interpreter runs as a workflow, and its effects run as activities."""
