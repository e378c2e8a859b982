"""The interpreter, its effects, and the handlers that execute them with models, tools and users."""
