"""`speed_up` for the length of a training step, on a model that is then as it was."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..model.speed_up import FastForward, can_speed_up


class FastPath:
    def __init__(self, wanted: bool) -> None:
        self.wanted = wanted
        self.forward: FastForward | None = None

    @contextmanager
    def laid(self, model: Any) -> Iterator[None]:
        """Around a run. It goes in before accelerate wraps `forward`, and lies idle in that wrapper afterwards."""
        if self.wanted and can_speed_up(model) and "forward" not in vars(model):
            model.forward = self.forward = FastForward(model, active=False)
        try:
            yield
        finally:
            if self.forward is not None and vars(model).get("forward") is self.forward:
                del model.forward
                self.forward = None

    @contextmanager
    def taken(self) -> Iterator[None]:
        """Around one forward pass."""
        route = self.forward or FastForward(None)
        route.active = True
        try:
            yield
        finally:
            route.active = False
