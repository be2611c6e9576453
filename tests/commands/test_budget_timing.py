"""The stopwatch of `--budget`, on a clock that the test sets."""

from itertools import accumulate, chain, repeat
from types import SimpleNamespace

import torch
from transformers import TrainerControl, TrainerState

from hf_pcgmlm.commands.budget.timing import _Stopwatch


def test_steps_that_compile_are_not_taken_for_the_speed_of_the_run(monkeypatch):
    args = SimpleNamespace(device=torch.device("cpu"), torch_compile=True)
    stopwatch, control = _Stopwatch(seconds=10), TrainerControl()
    for step, now in enumerate(accumulate(chain([60, 0.5, 0.5, 0.5, 0.5, 0.5, 40], repeat(0.5, 30))), 1):
        monkeypatch.setattr("time.monotonic", lambda now=now: now)
        stopwatch.on_step_end(args, TrainerState(global_step=step), control)
        if control.should_training_stop:
            break
    assert (stopwatch.seconds_per_step, step) == (0.5, 27)
