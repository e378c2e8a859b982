"""Starting and resuming runs: options, plans, and the `Runner` protocol with its local implementation."""
