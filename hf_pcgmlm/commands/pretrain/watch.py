"""At each evaluation of a pretraining run, show what the model has learnt so far."""

import sys
from pathlib import Path

from datasets import Dataset
from tqdm.auto import tqdm
from transformers import PreTrainedModel, PreTrainedTokenizerBase, TrainerCallback, TrainerState, TrainingArguments

from ...reports.cards import CURVE
from ...reports.plots import loss_curve
from ...utils.display import printable
from ..fill import sample_predictions

_SHOWN, _CANDIDATES = 3, 12


class ShowLearning(TrainerCallback):
    """Prints the same few filled masks each time, and redraws the loss curve in the output folder."""

    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, validation: Dataset | None) -> None:
        """`validation` is None for an objective that fills no masks."""
        self.model, self.tokenizer = model, tokenizer
        self.examples = validation and validation.select(range(0, len(validation), 1 + len(validation) // _CANDIDATES))

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, *_: object, **__: object) -> None:
        if state.global_step >= state.max_steps:  # the finished run shows both by itself
            return
        # Every process runs the model, because a sharded one needs them all.
        samples = sample_predictions(self.model, self.tokenizer, self.examples)[:_SHOWN] if self.examples else []
        if state.is_world_process_zero:
            for sample in samples:
                line = f"  {sample['text']}  ->  {' | '.join(sample['guesses'])} (it was {sample['answer']})"
                tqdm.write(printable(line), file=sys.stderr)
            Path(args.output_dir, CURVE).write_text(loss_curve(state.log_history, {}), encoding="utf-8")
