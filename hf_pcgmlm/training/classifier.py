"""The `Trainer` of `pcgmlm finetune`."""

from typing import Any

from ..model.base import PackedModel
from ..tasks.base import Task
from .checkpoints import CheckpointingTrainer


class ClassifierTrainer(CheckpointingTrainer):
    def __init__(self, task: Task, tokenizer: Any, fingerprint: str, **kwargs: Any) -> None:
        super().__init__(
            data_collator=task.collator_class(tokenizer),
            processing_class=tokenizer,
            preprocess_logits_for_metrics=lambda out, _: task.decide(out[0] if isinstance(out, tuple) else out),
            compute_metrics=lambda result: task.measure(result.predictions, result.label_ids),
            **kwargs,
        )
        self._fingerprint = fingerprint
        if not isinstance(self.model, PackedModel):
            self.model_accepts_loss_kwargs = False  # stock classifiers take num_items_in_batch, and ignore it

    def _run_settings(self) -> dict[str, Any]:
        return {"data fingerprint": self._fingerprint, "seed": self.args.seed, "rows a step": self.rows_per_step()}
