"""The learning rate of a run whose length changed on the way, and the checkpoint that a longer run continues from."""

from collections.abc import Callable, Sequence

from torch.optim.lr_scheduler import LambdaLR
from transformers import TrainerCallback, TrainerControl, TrainerState

Factor = Callable[[int], float]  # from a step to its share of the peak learning rate


def replanned_factor(planned_for: Callable[[int], Factor], history: Sequence[int], total: int) -> Factor:
    """The schedule of a run that had other totals before this one.

    When the total grows, the run moves to the schedule of the new total. When it shrinks, the learning rate falls in a
    straight line from where it is to zero.

    Args:
        planned_for: the schedule of a run that is planned for this many steps from its start.
        history: pairs of an earlier total and the last step at which it held, one after the other.
        total: the present total.
    """
    if not history:
        return planned_for(total)
    *older, earlier_total, changed_at = history
    before, longer = replanned_factor(planned_for, older, earlier_total), planned_for(total)

    def factor(step: int) -> float:
        if step <= changed_at:
            return before(step)
        if total > earlier_total:
            return longer(step)
        return before(changed_at) * max(0, total - step) / max(1, total - changed_at)

    return factor


def set_factor(lr_scheduler: LambdaLR, factor: Factor) -> None:
    scheduler = getattr(lr_scheduler, "scheduler", lr_scheduler)  # accelerate may have wrapped it
    scheduler.lr_lambdas = [factor] * len(scheduler.lr_lambdas)


class UseSchedule(TrainerCallback):
    def __init__(self, factor: Factor) -> None:
        self.factor = factor

    def on_train_begin(self, *_: object, lr_scheduler: LambdaLR, **__: object) -> None:
        set_factor(lr_scheduler, self.factor)


class SaveAtStep(TrainerCallback):
    def __init__(self, step: Callable[[], int | None]) -> None:
        self.step = step

    def on_step_end(self, args: object, state: TrainerState, control: TrainerControl, **_: object) -> None:
        control.should_save |= state.global_step == self.step()
