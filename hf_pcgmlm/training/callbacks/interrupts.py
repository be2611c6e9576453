"""Ctrl-C and SIGTERM finish the step and save before they end the run."""

import logging
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ..distributed import max_over_ranks

logger = logging.getLogger(__name__)


class SaveOnSignal(TrainerCallback):
    def __init__(self) -> None:
        self.enabled = True
        self.how_to_continue: Callable[[int], str] = lambda step: "Continue with resume_from_checkpoint."
        self.received = 0
        self.agreed = 0  # the signal that all ranks know of
        self.saved = 0  # the step whose checkpoint this rank is to announce

    @contextmanager
    def listening(self) -> Iterator[None]:
        self.received = self.agreed = self.saved = 0
        listens = self.enabled and threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, signal.SIGTERM) if listens else ()
        previous = {number: signal.signal(number, self._handle) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)
            if self.saved:
                logger.warning("Stopped, and saved checkpoint-%d. %s", self.saved, self.how_to_continue(self.saved))
        if self.received:  # it came after the last step
            _exit_for(self.received)

    def _handle(self, number: int, frame: object) -> None:
        if number == self.received == signal.SIGINT:  # a second Ctrl-C does not wait
            raise KeyboardInterrupt
        self.received = number

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        self.agreed = max_over_ranks(int(self.received))
        if self.agreed:
            control.should_save, control.should_evaluate = True, False

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        if self.agreed:
            if state.is_world_process_zero:
                self.saved = state.global_step
            _exit_for(self.agreed)


def _exit_for(number: int) -> None:
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
