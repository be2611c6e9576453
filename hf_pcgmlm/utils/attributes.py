"""Replace an object's attributes for the length of a block."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def replaced(instance: object, **attributes: object) -> Iterator[None]:
    """Set attributes on one instance, where they also hide its class's methods, and restore it afterwards."""
    own = vars(instance)
    previous = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            own.pop(name, None)
        own.update(previous)
