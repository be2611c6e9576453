"""The `Trainer` of `pcgmlm finetune`."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import EvalPrediction, PreTrainedTokenizerBase

from ..model.base import PackedModel
from ..tasks.base import Task, stored_labels
from ..tasks.results import ScoresByLabel
from .base import BaseTrainer
from .loader import Collate

_FEW_EXAMPLES, _CHECKED_EXAMPLES = 10, 256


class ClassifierTrainer(BaseTrainer):
    """Reports the task's metrics. `by_label` holds each label's scores on the validation set."""

    def __init__(
        self,
        task: Task,
        tokenizer: PreTrainedTokenizerBase,
        fingerprint: str,
        compute_metrics: Callable[[EvalPrediction], dict[str, float]] | None = None,
        **kwargs: Any,
    ) -> None:
        """Evaluation keeps only the decoded predictions, unless the user's `compute_metrics` needs the logits."""

        def keep(output: Tensor | tuple[Tensor, ...], labels: Tensor) -> Tensor:
            logits = output[0] if isinstance(output, tuple) else output
            return logits if compute_metrics else task.decode(logits)

        super().__init__(
            data_collator=Collate(task.collator_class(tokenizer), {*tokenizer.model_input_names, "labels"}),
            processing_class=tokenizer,
            preprocess_logits_for_metrics=keep,
            compute_metrics=self._score,
            **kwargs,
        )
        self._user_metrics = compute_metrics
        self._task, self._fingerprint, self.by_label = task, fingerprint, ScoresByLabel()
        self._learning_warnings: list[str] | None = None
        if not isinstance(self.model, PackedModel):
            self.model_accepts_loss_kwargs = False  # transformers' classifiers take num_items_in_batch, and ignore it

    def get_eval_dataloader(self, eval_dataset: Any = None) -> DataLoader:
        """With persistent workers, Trainer would reuse the validation set's loader for any other dataset."""
        if eval_dataset is not None and eval_dataset is not self.eval_dataset:
            return self.get_test_dataloader(eval_dataset)
        self._evaluated = self.eval_dataset
        return super().get_eval_dataloader()

    def get_test_dataloader(self, test_dataset: Any) -> DataLoader:
        self._evaluated = test_dataset
        return super().get_test_dataloader(test_dataset)

    def _decoded(self, kept: np.ndarray) -> np.ndarray:
        return self._task.decode(torch.from_numpy(kept)).numpy() if self._user_metrics else kept

    def _score(self, result: EvalPrediction) -> dict[str, float]:
        predictions, names = self._decoded(result.predictions), stored_labels(self.model.config)
        metrics, by_label = self._task.score(predictions, result.label_ids, self._evaluated, names)
        if self._evaluated is self.eval_dataset:
            self.by_label = by_label
            self._learning_warnings = self._task.learning_warnings(predictions, result.label_ids, names)
        return {**metrics, **self._user_metrics(result)} if self._user_metrics else metrics

    def learning_warnings(self) -> list[str]:
        """Warn of a model that does no better than a constant answer. Every rank calls this.

        The last evaluation of the validation set decides. If that is missing or tiny, training examples decide.
        """
        if self._learning_warnings is not None and len(self.eval_dataset) >= _FEW_EXAMPLES:
            return self._learning_warnings
        sample = self.train_dataset[:: 1 + len(self.train_dataset) // _CHECKED_EXAMPLES]
        self.compute_metrics: Callable[[EvalPrediction], dict[str, float]] | None = None
        try:
            result = self.predict(sample)
        finally:
            self.compute_metrics = self._score
        if result.predictions is None:  # with --prediction_loss_only
            return []
        names = stored_labels(self.model.config)
        return self._task.learning_warnings(self._decoded(result.predictions), result.label_ids, names)

    def _run_settings(self) -> dict[str, object]:
        return {"data fingerprint": self._fingerprint, "seed": self.args.seed, "rows a step": self.global_batch_size()}
