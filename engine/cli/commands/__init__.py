"""One module per command. Each defines `add_arguments` and `run_command`, and its docstring is the help text."""
