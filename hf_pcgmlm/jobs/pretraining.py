"""A plan with its text prepared: its rows, its tokenizer, its trainer and its card."""

import math
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers import set_seed

from ..data.builtin import BuiltinPart
from ..data.collator_base import masking_settings
from ..data.corpus import Corpus, cache_folder, grouped, prepare
from ..data.mixing import MixedRows, MixedStream
from ..data.reading.sources import Part, file_parts, hub_parts, saved_validation_parts
from ..data.streaming import StreamedRows
from ..data.tokenizing.coverage import STOP_ABOVE
from ..model.loading import check_fit, check_size, max_positions
from ..paths import as_list
from ..reports.cards import Card, data_sources
from ..reports.summary import corpus_facts
from ..training.ranks import first_ranks, host_group
from ..training.trainer import PCGMLMTrainer, data_seed, sampling_strategy
from .adapting import add_words
from .evaluation import fixed_batches, measured
from .models import make_model
from .plan import training_arguments
from .pretrain_plan import PretrainPlan
from .runs import about, outline, repeating_command, training_section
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


def _sizes(paths: Any, plan: PretrainPlan, parts: list[Part]) -> tuple[int, ...]:
    """How many of the parts each path stands for."""
    sizes = tuple(len(file_parts(name, plan.read, validation=True)) for name in as_list(paths))
    return sizes if sum(sizes) == len(parts) else ()  # else some file is named twice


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
        self.plan = plan
        if like:
            vars(self).update(
                {name: vars(like)[name] for name in ("parts", "held_parts", "reading", "corpus", "tokenizer")}
            )
        else:
            self._prepare()
        if not plan.past.checkpoint:
            _check_little_is_lost(self.corpus.summary, plan)
        self.config = plan.config(self.tokenizer)
        if plan.model.config_overrides and (limit := max_positions(self.config)):
            self.tokenizer.model_max_length = limit
        if not plan.model.tokenizer_source:
            self.tokenizer.model_max_length = max_positions(self.config) or max(512, plan.length)
            if not plan.past.checkpoint:  # there, the record names what has changed
                check_fit(self.tokenizer, self.config)
        self.collator = plan.collator(self.tokenizer)

        summary, self.rows = self.corpus.summary, self._training_rows()
        self.held_rows = _first(self.corpus.rows("validation"), plan.data.max_eval_samples)
        count = None if plan.data.streaming else len(self.rows)
        useful = 0 if plan.model.model_name_or_path else plan.objective.useful_steps
        self.schedule = schedule(plan, count, self.held_rows is not None, useful)
        parameters = check_size(self.config, plan.objective.model_class, "the config")
        row_tokens = (summary["train_tokens"] + summary["train_framing"]) / summary["train_rows"]
        self.outline = outline(plan, self.schedule, parameters, count, row_tokens)
        if weights := plan.data.train_weights:
            self.outline["sources"] = self._mixture(weights, max(0, self.schedule.steps) * plan.rows_a_step)

    def _prepare(self) -> None:
        """The first rank prepares. The others open its work, or repeat it once a node where no disk is shared."""
        plan, data, tokenizer = self.plan, self.plan.data, self.plan.named_tokenizer()
        if data.preprocessing_num_workers:
            os.environ["RAYON_NUM_THREADS"] = str(data.preprocessing_num_workers)
        self.parts, self.held_parts = find_parts(plan)
        sources = _sizes(plan.run.train_file, plan, self.parts) if data.train_weights else ()
        if data.train_weights and not sources:
            raise ValueError("with train_weights, no file may be in two of the train_file arguments")
        held = _sizes(plan.run.validation_file or (), plan, self.held_parts)
        self.reading = replace(plan.preparation, sources=sources, held_sources=held if len(held) > 1 else ())
        if plan.model.add_tokens:  # from the first source, where others are only replayed
            domain = grouped(self.parts, sources)[0]
            tokenizer = add_words(tokenizer, str(plan.model.add_tokens), domain, self.reading)
        work = self.parts, self.held_parts, tokenizer, self.reading, data.cache_dir
        key = _first_rank_first(plan, lambda: prepare(*work, data.overwrite_cache).folder.name)
        folder = cache_folder(data.cache_dir, key)
        self.corpus = Corpus(folder) if folder.exists() else prepare(*work)
        self.tokenizer = self.corpus.trained_tokenizer() if tokenizer is None else tokenizer

    def _training_rows(self) -> Any:
        plan, weights, seed = self.plan, self.plan.data.train_weights, data_seed(self.plan.checked)
        shares = [weight / sum(weights) for weight in weights] if weights else []
        if plan.data.streaming:
            order = None if sampling_strategy(plan.checked) == "sequential" else seed
            sources = grouped(self.parts, self.reading.sources)
            self.streams = [StreamedRows(p, self.tokenizer, self.reading, self.corpus.held_out, order) for p in sources]
            return MixedStream(self.streams, shares) if shares else self.streams[0]
        if shares:
            return MixedRows([self.corpus.rows(f"train-{number}") for number in range(len(shares))], shares, seed)
        return _first(self.corpus.rows("train"), plan.data.max_train_samples)

    def _mixture(self, weights: list[float], rows: int) -> list[dict[str, Any]]:
        """What the run reads of each source. The epochs of a stream are known only where it was all read ahead."""
        summary, sources = self.corpus.summary, []
        rows = (
            rows
            if self.plan.data.streaming
            else round(self.schedule.steps * len(self.rows) / -(-len(self.rows) // self.plan.rows_a_step))
        )
        for number, (name, weight) in enumerate(zip(as_list(self.plan.run.train_file or ()), weights, strict=True)):
            epochs = rows * weight / sum(weights) / summary["rows"][f"train-{number}"]
            tokens = round(epochs * summary["source_tokens"][number])
            sources.append(
                {"name": name, "tokens": tokens, "epochs": None if summary["head_of_stream_only"] else epochs}
            )
        return sources

    def by_file(self, model: Any) -> dict[str, dict[str, float]]:
        """Each validation file by itself, where there are several; or the held-out text of given weights."""
        plan, several = self.plan, self.reading.held_sources
        if self.held_rows is None or not (
            plan.trains and plan.evaluates and (several or plan.model.model_name_or_path)
        ):
            return {}
        names = as_list(plan.run.validation_file or ()) if several else ["held out"]
        found, how = {}, (plan.checked.seed, plan.checked.eval_batch_size, model.device)
        for number, name in enumerate(names):
            rows = _first(
                self.corpus.rows(f"validation-{number}" if several else "validation"), plan.data.max_eval_samples
            )
            found[name] = measured(
                model, plan.objective, fixed_batches(self.collator, rows or (), *how), self.tokenizer.mask_token_id
            )
        return found

    def trainer(self, **changes: Any) -> PCGMLMTrainer:
        plan, args = self.plan, training_arguments(self.plan.past, {**self.schedule.arguments, **changes})
        set_seed(args.seed)
        model = make_model(plan.model, plan.objective, self.config, self.tokenizer, plan.hub, self.corpus.token_counts)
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
            data_sources(self.parts, self.held_parts, self.held_rows is not None)
            | corpus_facts(self.corpus.summary, plan.length),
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
