"""A token that can be sent, and cannot be saved."""

from typing import Any


class Secret(str):
    """Trainer pickles its arguments beside every save, and uploads them. In a pickle this becomes None."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        return type(None), ()

    def __copy__(self) -> "Secret":
        return self

    def __deepcopy__(self, memo: Any) -> "Secret":
        return self

    def __repr__(self) -> str:
        return "'<hidden>'"
