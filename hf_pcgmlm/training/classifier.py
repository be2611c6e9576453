"""The `Trainer` of `pcgmlm finetune`."""

from typing import Any

from ..model.base import PackedModel
from ..tasks.base import Table, Task, stored_labels
from .checkpoints import CheckpointingTrainer
from .loader import Collate


class ClassifierTrainer(CheckpointingTrainer):
    def __init__(self, task: Task, tokenizer: Any, fingerprint: str, **kwargs: Any) -> None:
        super().__init__(
            data_collator=Collate(task.collator_class(tokenizer), {*tokenizer.model_input_names, "labels"}),
            processing_class=tokenizer,
            preprocess_logits_for_metrics=lambda out, _: task.decide(out[0] if isinstance(out, tuple) else out),
            compute_metrics=self._measure,
            **kwargs,
        )
        self._task, self._fingerprint, self.by_label = task, fingerprint, Table()
        if not isinstance(self.model, PackedModel):
            self.model_accepts_loss_kwargs = False  # stock classifiers take num_items_in_batch, and ignore it

    def _measure(self, result: Any) -> dict[str, float]:
        names = stored_labels(self.model.config)
        metrics, self.by_label = self._task.report(result.predictions, result.label_ids, self.eval_dataset, names)
        return metrics

    def _run_settings(self) -> dict[str, Any]:
        return {"data fingerprint": self._fingerprint, "seed": self.args.seed, "rows a step": self.rows_per_step()}
