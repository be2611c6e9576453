"""The `Trainer` of `pcgmlm finetune`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import EvalPrediction, PreTrainedTokenizerBase

from ..model.base import PackedModel
from ..tasks.base import Task, stored_labels
from ..tasks.results import ScoresByLabel
from .checkpoints import CheckpointingTrainer
from .loader import Collate


class ClassifierTrainer(CheckpointingTrainer):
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
        if not isinstance(self.model, PackedModel):
            self.model_accepts_loss_kwargs = False  # transformers' classifiers take num_items_in_batch, and ignore it

    def _score(self, result: EvalPrediction) -> dict[str, float]:
        predictions, names = result.predictions, stored_labels(self.model.config)
        if self._user_metrics:
            predictions = self._task.decode(torch.from_numpy(predictions)).numpy()
        metrics, self.by_label = self._task.score(predictions, result.label_ids, self.eval_dataset, names)
        return {**metrics, **self._user_metrics(result)} if self._user_metrics else metrics

    def _run_settings(self) -> dict[str, object]:
        return {"data fingerprint": self._fingerprint, "seed": self.args.seed, "rows a step": self.rows_per_step()}
