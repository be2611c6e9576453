"""The errors that a user can mend. They are the runtime's, so that one `except` catches those of both packages."""

from pcgmlm_runtime.errors import FileError, MissingFileError, TextError, UsageError, as_usage_error

__all__ = ["FileError", "MissingFileError", "TextError", "UsageError", "as_usage_error"]
