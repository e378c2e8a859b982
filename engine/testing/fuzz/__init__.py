"""Fuzzing of machines with Hypothesis. `search.fuzz_machine` is the entry point."""
