"""String helpers that every package shares."""

import unicodedata

ELLIPSIS = "…"  # the redactor looks for a partial secret before this character
CSV_DELIMITERS = ",;\t|"  # those that are detected, in order of preference


def truncate(text: str, max_length: int, *, rstrip: bool = False) -> str:
    """Return `text` if it has at most `max_length` characters, or else a prefix and an ellipsis within that length.

    With `rstrip`, whitespace before the ellipsis is removed.
    """
    if len(text) <= max_length:
        return text
    prefix = text[: max_length - 1]
    return (prefix.rstrip() if rstrip else prefix) + ELLIPSIS


def normalize_column_name(name: str) -> str:
    """Return a key that is equal for `Ticket ID`, `ticketId`, `ticket-id` and `ticket_id`."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKC", name).casefold())) or name
