"""The run store: recording a run's effects, and resuming or replaying the run from those records."""
