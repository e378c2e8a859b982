"""Offline testing of machines: `verifies` cases, coverage and fuzzing."""
