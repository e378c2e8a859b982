import os
import sys

# `python -m` puts the current directory first on `sys.path`. That is the workspace, which is not trusted.
if not sys.flags.safe_path and sys.path[0] == os.getcwd():  # noqa: PTH109
    del sys.path[0]

from engine.cli import main

sys.exit(main())
