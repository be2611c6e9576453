"""A plan with its text prepared: its rows, its tokenizer, its trainer and its card."""

import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers import set_seed

from ..data.builtin import BuiltinPart
from ..data.collator_base import masking_settings
from ..data.corpus import Corpus, cache_folder, prepare
from ..data.reading.sources import Part, file_parts, hub_parts, saved_validation_parts
from ..data.streaming import StreamedRows
from ..data.tokenizing.coverage import STOP_ABOVE
from ..model.loading import check_fit, check_size, max_positions
from ..reports.cards import Card, data_sources
from ..reports.summary import corpus_facts
from ..training.ranks import first_ranks, host_group
from ..training.trainer import PCGMLMTrainer, data_seed, sampling_strategy
from .models import make_model
from .plan import training_arguments
from .pretrain_plan import PretrainPlan
from .runs import outline, repeating_command, training_section
from .schedule import schedule


def _first_rank_first(plan: PretrainPlan, work: Callable[[], Any]) -> Any:
    """The others wait for its result, however long that takes."""
    host_group()
    return first_ranks(work() if plan.speaks else None)


def find_parts(plan: PretrainPlan) -> tuple[list[Part], list[Part]]:
    run, data = plan.run, plan.data
    if data.dataset_name is not None:
        hub = {"cache_dir": data.cache_dir, "token": plan.model.token}
        source = data.dataset_name, data.dataset_config_name, data.streaming
        if plan.checked.world_size > 1:  # a download happens once
            _first_rank_first(plan, lambda: bool(hub_parts(*source, **hub)))
        train, validation = hub_parts(*source, **hub)
    elif run.train_file is not None:
        train, validation = file_parts(run.train_file, plan.read), saved_validation_parts(run.train_file)
    else:
        train, validation = [BuiltinPart()], []
    if run.validation_file is not None:
        validation = file_parts(run.validation_file, plan.read, validation=True)
    return train, validation


def _check_little_is_lost(summary: dict[str, Any], plan: PretrainPlan) -> None:
    asked_for = summary["marks_share"] if plan.model.strip_accents else 0.0
    if summary["lost_share"] - asked_for > STOP_ABOVE:
        raise ValueError(summary["warnings"][0])
    if not summary["learnable_tokens"]:
        raise ValueError("every token is unknown or special, so there is nothing to learn; check --tokenizer_name")


def _first(rows: Any, most: int | None) -> Any:
    return rows if rows is None or not most else rows.select(range(min(most, len(rows))))


class Pretraining:
    def __init__(self, plan: PretrainPlan, like: "Pretraining | None" = None) -> None:
        """`like` is a job on the same rows, whose preparation this one takes over."""
        self.plan, named = plan, plan.named_tokenizer()
        self.parts: list[Part]
        self.held_parts: list[Part]
        self.parts, self.held_parts = (like.parts, like.held_parts) if like else find_parts(plan)
        self.corpus: Corpus = like.corpus if like else self._prepare(named)
        self.tokenizer = self.corpus.trained_tokenizer() if named is None else named
        if not plan.past.checkpoint:
            _check_little_is_lost(self.corpus.summary, plan)
        self.config = plan.config(self.tokenizer)
        if named is None:
            self.tokenizer.model_max_length = max_positions(self.config) or max(512, plan.length)
            if not plan.past.checkpoint:  # there, the record names what has changed
                check_fit(self.tokenizer, self.config)
        self.collator = plan.collator(self.tokenizer)

        summary, streams = self.corpus.summary, plan.data.streaming
        self.held_rows = _first(self.corpus.rows("validation"), plan.data.max_eval_samples)
        self.rows = _first(self.corpus.rows("train"), plan.data.max_train_samples)
        count = None if streams else len(self.rows)
        useful = 0 if plan.model.model_name_or_path else plan.objective.useful_steps
        self.schedule = schedule(plan, count, self.held_rows is not None, useful)
        parameters = check_size(self.config, plan.objective.model_class, "the config")
        row_tokens = (summary["train_tokens"] + summary["train_framing"]) / summary["train_rows"]
        self.outline = outline(plan, self.schedule, parameters, count, row_tokens)
        if streams:
            seed = None if sampling_strategy(plan.checked) == "sequential" else data_seed(plan.checked)
            self.rows = StreamedRows(self.parts, self.tokenizer, plan.preparation, self.corpus.held_out, seed)

    def _prepare(self, tokenizer: Any) -> Corpus:
        """The first rank prepares. The others open its work, or repeat it once a node where no disk is shared."""
        plan, data = self.plan, self.plan.data
        if data.preprocessing_num_workers:
            os.environ["RAYON_NUM_THREADS"] = str(data.preprocessing_num_workers)
        work = self.parts, self.held_parts, tokenizer, plan.preparation, data.cache_dir
        folder = cache_folder(
            data.cache_dir, _first_rank_first(plan, lambda: prepare(*work, data.overwrite_cache).folder.name)
        )
        return Corpus(folder) if folder.exists() else prepare(*work)

    def trainer(self, **changes: Any) -> PCGMLMTrainer:
        plan, args = self.plan, training_arguments(self.plan.past, {**self.schedule.arguments, **changes})
        set_seed(args.seed)
        model = make_model(plan.model, plan.objective, self.config, plan.hub, self.corpus.token_counts)
        return PCGMLMTrainer(
            model=model,
            optimizers=plan.optimizers(model),
            args=args,
            data_collator=self.collator,
            train_dataset=self.rows,
            eval_dataset=self.held_rows,
            processing_class=self.tokenizer,
            token_counts=self.corpus.token_counts,
            data_fingerprint=self.corpus.summary["fingerprint"],
        )

    def evaluate(self, trainer: PCGMLMTrainer) -> dict[str, Any]:
        metrics, summary = trainer.evaluate(), self.corpus.summary
        if "eval_blank_loss" in metrics and summary["validation_characters"]:
            a_character = summary["validation_tokens"] / summary["validation_characters"]
            metrics["eval_bits_per_character"] = metrics["eval_blank_loss"] * a_character / math.log(2)
        return metrics

    def card(self, trainer: PCGMLMTrainer, metrics: dict[str, Any], warnings: list[str]) -> Card:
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
            data_sources(self.parts, self.held_parts, self.held_rows is not None)
            | corpus_facts(self.corpus.summary, plan.length),
            {
                "Masking": {"objective": plan.objective.name, **recipe},
                "Training": training_section(self.outline | start, trainer),
            },
            metrics,
            repeating_command(plan),
            warnings,
        )
