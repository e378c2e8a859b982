"""Print the script that completes commands, options, topics and run ids in a shell."""

import argparse
from collections.abc import Iterable, Sequence
from contextlib import suppress

from engine.cli import COMMANDS, EXIT_SUCCESS, LAST_RUN_ALIAS, build_parser
from engine.language.errors import UsageError
lazy from engine.cli.manual import list_topics
lazy from engine.execution.options import get_data_directory
lazy from engine.ledger.store import RunStore
lazy from engine.runtime.permissions import DEFAULT_RULES

_MAX_RUN_ID_COUNT = 50

# Each script passes the words up to the cursor, and completes file names if it gets no candidates.
_SCRIPTS = frozendict(
    bash="""_engine() {
  local words=("${COMP_WORDS[@]:1:COMP_CWORD}") candidate
  COMPREPLY=()
  while IFS= read -r candidate; do
    COMPREPLY+=("$candidate")
  done < <(engine completion bash "${words[@]/#/--word=}" 2>/dev/null)
}
complete -o default -F _engine engine""",
    zsh="""#compdef engine
_engine() {
  local -a arguments=("${(@)words[2,CURRENT]}")
  local -a candidates=(${(f)"$(engine completion zsh "--word=${^arguments[@]}" 2>/dev/null)"})
  if (( $#candidates )); then compadd -a candidates; else _files; fi
}
compdef _engine engine""",
    fish="""function __engine_complete
  set -l current (commandline -ct)
  set -l words (commandline -opc)[2..] "$current"
  engine completion fish --word=$words 2>/dev/null | string match -r '.+'; or __fish_complete_path "$current"
end
complete -c engine -f -a '(__engine_complete)'""",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `engine completion` to `parser`."""
    parser.add_argument("shell", choices=list(_SCRIPTS), metavar="SHELL", help=", ".join(_SCRIPTS))
    parser.add_argument("--word", action="append", dest="words", help=argparse.SUPPRESS)


def run_command(arguments: argparse.Namespace) -> int:
    """Execute `engine completion`, and return its exit code."""
    if arguments.words is None:
        print(_SCRIPTS[arguments.shell])
        return EXIT_SUCCESS
    *previous_words, prefix = arguments.words
    for candidate in _list_candidates(previous_words, prefix):
        if candidate.startswith(prefix):
            print(candidate)
    return EXIT_SUCCESS


def _list_candidates(previous_words: Sequence[str], prefix: str) -> Iterable[str]:
    if not previous_words:
        return [*COMMANDS, "--help", "--version"]
    command, *words = previous_words
    if command not in COMMANDS:
        return ()
    actions = [action for action in build_parser(command)._actions if action.help != argparse.SUPPRESS]
    if prefix.startswith("-"):
        return [option for action in actions for option in action.option_strings if option.startswith("--")]
    action = _find_next_action(actions, words)
    return _list_values(action) if action else ()


def _find_next_action(actions: Sequence[argparse.Action], words: Sequence[str]) -> argparse.Action | None:
    """Return the option or the positional argument that the word after `words` is a value of."""
    options = {option: action for action in actions for option in action.option_strings}
    positionals = [action for action in actions if not action.option_strings]
    pending_option = None
    for word in words:
        if word.startswith("-"):
            pending_option = options[word] if word in options and options[word].nargs != 0 else None
        elif pending_option:
            pending_option = pending_option if word == "=" else None  # bash splits `--name=value` into three words
        elif positionals and positionals[0].nargs not in ("*", "+"):
            del positionals[0]
    return pending_option or next(iter(positionals), None)


def _list_values(action: argparse.Action) -> Iterable[str]:
    match action.metavar:
        case "RUN":
            return [LAST_RUN_ALIAS, *_list_recent_run_ids()]
        case "TOPIC":
            return list_topics()
        case "CAPABILITY":
            return DEFAULT_RULES
    return map(str, action.choices or ())


def _list_recent_run_ids() -> list[str]:
    with suppress(UsageError):
        if store := RunStore.open_existing(get_data_directory({})):
            return [run.run_id for run in store.list_runs(limit=_MAX_RUN_ID_COUNT)]
    return []
