"""The errors that a user can mend. The command line prints them as one line; any other error keeps its traceback."""

from collections.abc import Iterator
from contextlib import contextmanager


class UsageError(ValueError):
    """An option, an argument or an input is wrong. The message names the cause and, where it can, the remedy.

    Examples:
        >>> try:
        ...     pretrain(train_file="missing.txt")
        ... except UsageError as error:
        ...     print(error)
    """


class FileError(UsageError, OSError):
    """A file that the user named cannot be read or written."""


class MissingFileError(FileError, FileNotFoundError):
    """A file that the user named does not exist."""


class TextError(UsageError):
    """One of several texts cannot be read. A caller that knows where it came from can name that in place of `index`."""

    def __init__(self, index: int, reason: str) -> None:
        super().__init__(f"text {index}: {reason}")
        self.index, self.reason = index, reason


@contextmanager
def as_usage_error(context: str, *kinds: type[Exception]) -> Iterator[None]:
    """Convert a library's error into a `UsageError`, around a call that can fail only through the user's input.

    Args:
        context: what was being read or built, such as a path or an option. It starts the message.
        kinds: the exception classes to convert. By default, `ValueError`.
    """
    converted = kinds or (ValueError,)
    try:
        yield
    except UsageError:
        raise
    except converted as error:
        raise UsageError(f"{context}: {' '.join(str(error).split())}") from error
