"""A plan and its prepared text, as a trainer, an outline and a card."""

import math
from pathlib import Path
from typing import Any

from transformers import set_seed

from ...data.collators.base import masking_settings
from ...model.init.vectors import init_from_vectors
from ...model.io.loading import check_size, check_tokenizer_fits, max_positions
from ...reports.cards import Card, data_sources
from ...reports.summary import corpus_facts
from ...training.trainer import PCGMLMTrainer
from ...utils.paths import as_list
from ..inference.evaluate_mlm import fixed_batches, measured
from .dataset import Text
from .model import make_model
from .plan import training_arguments
from .pretrain_plan import PretrainPlan
from .runs import about, outline, repeating_command, training_section
from .schedule import schedule


class Pretraining:
    def __init__(self, plan: PretrainPlan, text: Text | None = None) -> None:
        """Another plan's `text` will do, where both give the same rows."""
        self.plan, self.text = plan, text or Text(plan)
        self.tokenizer = self.text.tokenizer
        self.config, self.collator = plan.config(self.tokenizer), plan.collator(self.tokenizer)
        trained, limit = not plan.model.tokenizer_source, max_positions(self.config)
        if trained or (limit and plan.model.config_overrides):
            self.tokenizer.model_max_length = limit or max(512, plan.length)
        if trained and not plan.past.checkpoint:  # there, the record names what has changed
            check_tokenizer_fits(self.tokenizer, self.config)

        self.rows = self.text.training_rows(plan)
        self.held_rows = self.text.first_rows("validation", plan.data.max_eval_samples)
        count = None if plan.data.streaming else len(self.rows)
        useful = 0 if plan.model.model_name_or_path else plan.objective.useful_steps
        self.schedule = schedule(plan, count, self.held_rows is not None, useful)
        parameters = check_size(self.config, plan.objective.model_class, "the config")
        self.outline = outline(plan, self.schedule, parameters, count, self.text.row_tokens)
        if plan.data.train_weights:
            self.outline["sources"] = self.text.mixture(plan, self.outline["tokens_to_read"] or 0)

    def by_file(self, model: Any) -> dict[str, dict[str, float]]:
        """Each validation file by itself, where there are several; or the held-out text of given weights."""
        plan, args, names = self.plan, self.plan.checked, {}
        if self.text.reading.held_sources:
            names = {name: f"validation-{at}" for at, name in enumerate(as_list(plan.run.validation_file or ()))}
        elif plan.model.model_name_or_path and self.held_rows is not None:
            names = {"held out": "validation"}
        found = {}
        for name, stored in names.items() if plan.trains and plan.evaluates else ():
            rows = self.text.first_rows(stored, plan.data.max_eval_samples) or ()
            batches = fixed_batches(self.collator, rows, args.seed, args.eval_batch_size, model.device)
            found[name] = measured(model, plan.objective, batches, self.tokenizer.mask_token_id)
        return found

    def trainer(self, **changes: Any) -> PCGMLMTrainer:
        plan, args = self.plan, training_arguments(self.plan.past, {**self.schedule.arguments, **changes})
        set_seed(args.seed)
        model = make_model(
            plan.model, plan.objective, self.config, self.tokenizer, plan.hub, self.text.corpus.token_counts
        )
        if plan.model.init == "vectors" and not plan.past.checkpoint:
            init_from_vectors(model, self.text.vectors(plan, self.config))
        return PCGMLMTrainer(
            model=model,
            optimizers=plan.optimizers(model),
            args=args,
            data_collator=self.collator,
            train_dataset=self.rows,
            eval_dataset=self.held_rows,
            processing_class=self.tokenizer,
            token_counts=self.text.corpus.token_counts,
            data_fingerprint=self.text.summary["fingerprint"],
        )

    def evaluate(self, trainer: PCGMLMTrainer) -> dict[str, Any]:
        metrics, summary = trainer.evaluate(), self.text.summary
        if "eval_blank_loss" in metrics and summary["validation_characters"]:
            a_character = summary["validation_tokens"] / summary["validation_characters"]
            metrics["eval_bits_per_character"] = metrics["eval_blank_loss"] * a_character / math.log(2)
        return metrics

    def card(self, trainer: PCGMLMTrainer, metrics: dict[str, Any], warnings: list[str], by_file: Any) -> Card:
        plan = self.plan
        recipe = masking_settings(self.collator, plan.checked.seed)
        recipe = {name: str(value) for name, value in recipe.items() if value is not None and value is not False}
        recipe = {name: value for name, value in recipe.items() if name not in ("mlm", "special_ids", "mask_token_id")}
        start = {"start": plan.model.init} if plan.model.init else {}
        return Card(
            Path(plan.checked.output_dir).resolve().name,
            plan.objective.pipeline,
            trainer.model,
            plan.model.model_name_or_path,
            plan.data.dataset_name,
            data_sources(self.text.parts, self.text.held_parts, self.held_rows is not None)
            | corpus_facts(self.text.summary, plan.length),
            {
                "Masking": {"objective": plan.objective.name, **recipe},
                "Training": training_section(self.outline | start, trainer),
            },
            metrics,
            repeating_command(plan),
            warnings,
            by_file,
            about=about(plan, self.tokenizer),
        )
