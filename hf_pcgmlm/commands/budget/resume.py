"""A new `--budget` for a resumed run. The run's own speed so far turns it into a number of steps."""

import math

from ...config import presets
from ...config.options import seconds_in
from ...config.resolve import PretrainConfig
from ...errors import UsageError
from ...utils.display import duration
from ..common.length import finishing_total


def apply_new_budget(config: PretrainConfig, examples: int | None, processes: int) -> tuple[PretrainConfig, list[str]]:
    """Return the configuration with the steps that a run of this budget would take, and notes for the user."""
    resume, budget = config.sources.resume, config.data.budget
    if not (resume and resume.options and budget) or {"max_steps", "num_train_epochs"} & config.sources.user.keys():
        return config, []
    if resume.options.get("budget") and seconds_in(resume.options["budget"]) == seconds_in(budget):
        return config, []
    seconds_per_step = max(resume.seconds, 1e-9) / resume.step
    steps = int((seconds_in(budget) - resume.state.get("budget_overhead", 0)) / seconds_per_step)
    if steps < resume.step:
        raise UsageError(
            f"the run has already trained for {duration(resume.seconds)}, which leaves nothing of {budget}; "
            f"to finish it soon, pass --max_steps {finishing_total(resume.step)}"
        )
    epochs = presets.MAX_ADAPTATION_EPOCHS if config.model.model_name_or_path else presets.MAX_EPOCHS
    limit = max(resume.total, epochs * math.ceil(examples / config.global_batch_size(processes))) if examples else steps
    notes = [f"the text is too small for {budget}: the run stops after {limit:,} steps"] if steps > limit else []
    return config.with_user(max_steps=min(steps, limit)), notes
