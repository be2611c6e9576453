"""The options of `pcgmlm compare`, beside those that it passes on to each fine-tuning run."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from ..errors import UsageError
from .defaults import LOWER_IS_BETTER
from .options import listed
from .reading import option

_NOT_FOR_A_COMPARISON = {
    "seed": "it runs the seeds 0 to N-1; give N with --seeds",
    "max_train_samples": "give the numbers of examples with --train_samples",
    "resume_from_checkpoint": "the same command continues an interrupted comparison",
    "push_to_hub": "upload the folder of the best model afterwards",
    "dry_run": "`pcgmlm finetune --dry_run` shows how the data is read",
}


@dataclass(frozen=True)
class CompareOptions:
    seeds: int = option(3, "Fine-tune each model with the seeds 0 to N-1.")
    control: bool = option(True, "Add the first model's architecture and tokenizer with freshly initialized weights.")
    learning_rate: list[str] | None = option(
        None, "One or several, of which each model gets its best. The word default stands for the model's own."
    )
    train_samples: list[str] | None = option(
        None, "Repeat the comparison with these numbers of training examples, such as 100 1000 all."
    )
    output_dir: str = option("comparison", "Where the report, the finished runs and the best model go.")
    overwrite_output_dir: bool = option(False, "Discard the finished runs in output_dir, and start again.")

    def __post_init__(self) -> None:
        if not isinstance(self.seeds, int) or self.seeds < 1:
            raise UsageError(f"seeds is how many seeds to run, at least 1; got {self.seeds!r}")
        self.learning_rates()
        self.sample_sizes()

    def learning_rates(self) -> list[float | None]:
        """Each one once, with None for the model's default."""
        rates: list[float | None] = []
        for value in listed(self.learning_rate) or [None]:
            try:
                rate = None if value in (None, "default") else float(str(value))
            except ValueError:
                rate = math.nan
            if rate is not None and not 0 < rate < math.inf:
                raise UsageError(f"learning_rate takes numbers above 0 and the word default, got {value!r}")
            rates.append(rate)
        return list(dict.fromkeys(rates))

    def sample_sizes(self) -> list[int | None]:
        """Each one once, the largest first, with None for all examples."""
        sizes: set[int | None] = set()
        for value in listed(self.train_samples) or [None]:
            if value not in (None, "all") and not (str(value).isdecimal() and int(str(value))):
                raise UsageError(f"train_samples takes whole numbers above 0 and the word all, got {value!r}")
            sizes.add(None if value in (None, "all") else int(str(value)))
        return sorted(sizes, key=lambda size: -(size or math.inf))


def check_run_options(options: Mapping[str, object]) -> None:
    """Refuse the options of `finetune` that make no sense for the runs of a comparison."""
    for name, remedy in _NOT_FOR_A_COMPARISON.items():
        if options.get(name) is not None and options[name] is not False:
            raise UsageError(f"compare does not take {name}: {remedy}")
    if str(metric := options.get("metric_for_best_model")).endswith(LOWER_IS_BETTER):
        raise UsageError(
            f"compare ranks by a score of which more is better, such as macro_f1 or pearson; not by {metric}"
        )
    for name in ("do_train", "do_eval"):
        if not options.get(name, True):
            raise UsageError(f"compare trains and evaluates every model; drop {name}")
