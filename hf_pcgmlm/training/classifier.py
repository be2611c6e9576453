"""The `Trainer` of `pcgmlm finetune`."""

from typing import Any

from torch.utils.data import DataLoader
from transformers import EvalPrediction, PreTrainedTokenizerBase

from ..model.base import PackedModel
from ..tasks.base import Task, stored_labels
from ..tasks.results import ScoresByLabel
from .checkpoints import CheckpointingTrainer
from .loader import Collate


class ClassifierTrainer(CheckpointingTrainer):
    """Reports the task's metrics. `by_label` holds each label's scores on the validation set."""

    def __init__(self, task: Task, tokenizer: PreTrainedTokenizerBase, fingerprint: str, **kwargs: Any) -> None:
        super().__init__(
            data_collator=Collate(task.collator_class(tokenizer), {*tokenizer.model_input_names, "labels"}),
            processing_class=tokenizer,
            preprocess_logits_for_metrics=lambda out, _: task.decode(out[0] if isinstance(out, tuple) else out),
            compute_metrics=self._score,
            **kwargs,
        )
        self._task, self._fingerprint, self.by_label = task, fingerprint, ScoresByLabel()
        if not isinstance(self.model, PackedModel):
            self.model_accepts_loss_kwargs = False  # transformers' classifiers take num_items_in_batch, and ignore it

    def get_eval_dataloader(self, eval_dataset: Any = None) -> DataLoader:
        """With persistent workers, Trainer would reuse the validation set's loader for any other dataset."""
        self._evaluated = self.eval_dataset if eval_dataset is None else eval_dataset
        is_validation = self._evaluated is self.eval_dataset
        return super().get_eval_dataloader() if is_validation else self.get_test_dataloader(eval_dataset)

    def _score(self, result: EvalPrediction) -> dict[str, float]:
        names = stored_labels(self.model.config)
        metrics, by_label = self._task.score(result.predictions, result.label_ids, self._evaluated, names)
        if self._evaluated is self.eval_dataset:
            self.by_label = by_label
        return metrics

    def _run_settings(self) -> dict[str, object]:
        return {"data fingerprint": self._fingerprint, "seed": self.args.seed, "rows a step": self.rows_per_step()}
