"""Runs the `engine` command in the test's own process, which is much faster than a subprocess."""

import io
import json
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple
from unittest import mock

from engine import cli


class CommandResult(NamedTuple):
    """A command's exit code, standard output and standard error."""

    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out)


def run_cli(*arguments):
    """Run `engine` with `arguments`, leaving the process's signal handlers unchanged."""
    with (
        mock.patch.object(cli, "_prepare_process"),
        redirect_stdout(io.StringIO()) as out,
        redirect_stderr(io.StringIO()) as err,
    ):
        code = cli.main(list(map(str, arguments)))
    return CommandResult(code, out.getvalue(), err.getvalue())
