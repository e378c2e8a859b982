"""Splitting rows into those that candidates are built from, compared on, and finally tested on."""

from collections.abc import Sequence

from msgspec import Struct

from engine.evaluation.dataset import EvalRow, hash_value
from engine.language.errors import UsageError
from engine.language.values import to_text
from engine.runtime.example_set import normalize_text

_MIN_GROUP_COUNT = 3  # in each split


class DataSplit(Struct, frozen=True):
    """Three sets of rows, no two of which share inputs."""

    training: list[EvalRow]
    validation: list[EvalRow]
    test: list[EvalRow]


def split_rows(
    eval_rows: Sequence[EvalRow], training_rows: Sequence[EvalRow] | None, max_validation_count: int
) -> DataSplit:
    """Return a split that depends only on the rows' inputs. Raises `UsageError` if there are too few rows.

    With `training_rows`, all `eval_rows` are test rows. Otherwise a third of them are.
    """
    test_groups = _group_rows(eval_rows)
    if training_rows is None:
        keys = list(test_groups)
        groups = [test_groups.pop(key) for key in keys[len(keys) // 3 :]]
    else:
        groups = [group for key, group in _group_rows(training_rows).items() if key not in test_groups]
    if min(len(test_groups), len(groups) // 2) < _MIN_GROUP_COUNT:
        raise UsageError(
            f"too few rows with distinct inputs: {len(test_groups)} for the test and {len(groups)} for the search, "
            f"where the minimums are {_MIN_GROUP_COUNT} and {2 * _MIN_GROUP_COUNT}; add rows"
        )
    validation_count = min(max_validation_count, len(groups) // 2)
    return DataSplit(
        [row for group in groups[validation_count:] for row in group if not row.error],
        [row for group in groups[:validation_count] for row in group][:max_validation_count],
        [row for group in test_groups.values() for row in group],
    )


def _group_rows(rows: Sequence[EvalRow]) -> dict[str, list[EvalRow]]:
    """Group `rows` by their inputs, ignoring case and whitespace. Sorting by hash shuffles the groups."""
    groups: dict[str, list[EvalRow]] = {}
    for row in rows:
        inputs = sorted((name, normalize_text(to_text(value))) for name, value in row.inputs.items())
        groups.setdefault(hash_value(row.key if row.error else inputs), []).append(row)
    return dict(sorted(groups.items()))
