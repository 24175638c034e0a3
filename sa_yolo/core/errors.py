"""The exception for errors that a user can correct."""

import difflib
from collections.abc import Iterable


class UserError(ValueError):
    """An error that the user can correct. The message names the file or flag, the value and the remedy."""


def format_suggestion(mistyped: str, choices: Iterable[str]) -> str:
    """Return " Did you mean X?" for the choice most similar to `mistyped`, or "" if none is similar.

    Example:
        >>> format_suggestion("--batch-size", ["--data.batch_size", "--model.arch"])
        ' Did you mean --data.batch_size?'
    """

    def compute_similarity(choice: str) -> tuple[float, ...]:
        """Compare the last component of a dotted name first, because users often omit or confuse a flag's group."""
        pairs = [(_get_last_component(mistyped), _get_last_component(choice)), (mistyped, choice)]
        return tuple(difflib.SequenceMatcher(None, *pair).ratio() for pair in pairs)

    nearest = max(choices, key=compute_similarity, default="")
    return f" Did you mean {nearest}?" if compute_similarity(nearest)[0] >= 0.6 else ""


def _get_last_component(name: str) -> str:
    return name.lstrip("-").rpartition(".")[2].replace("-", "_")
