"""The errors that users are meant to read."""

from collections.abc import Collection, Iterable
from difflib import get_close_matches


class UserError(Exception):
    """A mistake that the user can mend. The message names the file, row or value, and the fix."""


class ImageError(UserError):
    """A file that is not a usable image. Trying the same bytes again will not help."""


class NotAnImageError(ImageError):
    """A file of no known image format."""


class OversizeImageError(ImageError):
    """An image with more bytes or pixels than the limits allow."""


class StorageError(UserError):
    """A disk or object store failed to answer. Trying again later may help."""


class OutageError(StorageError):
    """The object store itself is out of reach, so no other file would fare better."""


def suggestion(typed: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or else lists them."""
    names = list(known)
    if nearest := get_close_matches(typed, names, n=1):
        return f"Did you mean {nearest[0]!r}?"
    return f"Choose from: {', '.join(names[:30])}{', ...' if len(names) > 30 else ''}."


def no_such(kind: str, typed: str, known: Iterable[str]) -> UserError:
    """The error for a name that is not among the known ones."""
    return UserError(f"There is no {kind} {typed!r}. {suggestion(str(typed), known)}")


def require_known(kind: str, typed: str, known: Collection[str]) -> None:
    if typed not in known:
        raise no_such(kind, typed, known)
