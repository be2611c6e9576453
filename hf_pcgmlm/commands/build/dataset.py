"""A plan's text, prepared once for all ranks: its sources, its tokenizer and its rows."""

import math
import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from ...data.corpus.builtin import BuiltinPart
from ...data.corpus.mixing import MixedDataset, MixedStream
from ...data.corpus.prepare import Corpus, cache_folder, grouped, prepare
from ...data.corpus.streaming import StreamedDataset
from ...data.reading.sources import Part, file_parts, hub_parts, saved_validation_parts
from ...data.tokenizing.coverage import STOP_ABOVE
from ...errors import UsageError
from ...model.init.vectors import MOST_TOKENS, word_vectors
from ...training.arguments import data_seed, sampling_strategy
from ...training.distributed import broadcast, cpu_group
from ...utils.paths import as_list
from .new_tokens import add_words
from .pretrain_plan import PretrainPlan


def _first_rank_first(plan: PretrainPlan, work: Callable[[], Any]) -> Any:
    """The others wait for its result, however long that takes."""
    cpu_group()
    return broadcast(work() if plan.speaks else None)


def find_parts(plan: PretrainPlan) -> tuple[list[Part], list[Part]]:
    """Those to train on, and those that are held out."""
    run, data = plan.run, plan.data
    if (name := data.dataset_name) is not None:

        def load() -> tuple[list[Part], list[Part]]:
            hub = {"cache_dir": data.cache_dir, "token": plan.model.token}
            return hub_parts(name, data.dataset_config_name, data.streaming, **hub)

        if plan.checked.world_size > 1:  # a download happens once
            _first_rank_first(plan, lambda: bool(load()))
        train, validation = load()
    elif run.train_file is not None:
        train, validation = file_parts(run.train_file, plan.read), saved_validation_parts(run.train_file)
    else:
        train, validation = [BuiltinPart()], []
    if run.validation_file is not None:
        validation = file_parts(run.validation_file, plan.read, validation=True)
    return train, validation


def _sizes(paths: Any, plan: PretrainPlan, parts: list[Part]) -> tuple[int, ...]:
    """How many of the parts each path stands for. Empty if some file is named twice."""
    sizes = tuple(len(file_parts(name, plan.read, validation=True)) for name in as_list(paths or ()))
    return sizes if sum(sizes) == len(parts) else ()


class Text:
    def __init__(self, plan: PretrainPlan) -> None:
        """The first rank prepares. The others open its work, or repeat it once a node where no disk is shared."""
        data, tokenizer = plan.data, plan.named_tokenizer()
        if data.preprocessing_num_workers:
            os.environ["RAYON_NUM_THREADS"] = str(data.preprocessing_num_workers)
        self.parts, self.held_parts = find_parts(plan)
        sources = _sizes(plan.run.train_file, plan, self.parts) if data.train_weights else ()
        if data.train_weights and not sources:
            raise UsageError("with train_weights, no file may be in two of the train_file arguments")
        held = _sizes(plan.run.validation_file, plan, self.held_parts)
        self.reading = replace(plan.preparation, sources=sources, held_sources=held if len(held) > 1 else ())
        if plan.model.add_tokens:  # from the first source, where others are only replayed
            tokenizer = add_words(tokenizer, str(plan.model.add_tokens), grouped(self.parts, sources)[0], self.reading)
        work = self.parts, self.held_parts, tokenizer, self.reading, data.cache_dir
        key = _first_rank_first(plan, lambda: prepare(*work, data.overwrite_cache).folder.name)
        folder = cache_folder(data.cache_dir, key)
        self.corpus = Corpus(folder) if folder.exists() else prepare(*work)
        self.tokenizer = self.corpus.trained_tokenizer() if tokenizer is None else tokenizer
        self.summary, self.streams = self.corpus.summary, list[StreamedDataset]()
        self._vectors: Tensor | None = None
        if not plan.past.checkpoint:
            self._check_little_is_lost(bool(plan.model.strip_accents))

    def _check_little_is_lost(self, strips_accents: bool) -> None:
        if self.summary["lost_share"] - strips_accents * self.summary["marks_share"] > STOP_ABOVE:
            raise UsageError(self.summary["warnings"][0])
        if not self.summary["learnable_tokens"]:
            raise UsageError("every token is unknown or special, so there is nothing to learn; check --tokenizer_name")

    def first_rows(self, name: str, most: int | None) -> Any:
        rows = self.corpus.rows(name)
        return rows if rows is None or not most else rows.select(range(min(most, len(rows))))

    def _sample(self, plan: PretrainPlan) -> np.ndarray:
        """Stretches of the prepared training text, spread evenly over each source."""
        weights, stretches = plan.data.train_weights or [1.0], []
        for number, weight in enumerate(weights):
            rows = self.first_rows(f"train-{number}" if self.reading.sources else "train", plan.data.max_train_samples)
            chunks = rows.data.column("input_ids").chunks
            share = min(1.0, MOST_TOKENS * weight / sum(weights) / (len(rows) * self.row_tokens))
            picks = np.linspace(0, len(chunks), math.ceil(share * len(chunks)), endpoint=False, dtype=int)
            stretches += [chunks[at].flatten().to_numpy() for at in picks]
        return np.concatenate(stretches)

    def vectors(self, plan: PretrainPlan, config: Any) -> Tensor:
        """Of the words. They are counted once, though a budget builds its model twice."""
        if self._vectors is None:
            self._vectors = word_vectors(self._sample(plan), config.vocab_size, config.hidden_size)
        return self._vectors

    def training_rows(self, plan: PretrainPlan) -> Any:
        weights, seed = plan.data.train_weights or [], data_seed(plan.checked)
        shares = [weight / sum(weights) for weight in weights]
        if plan.data.streaming:
            order = None if sampling_strategy(plan.checked) == "sequential" else seed
            sources = grouped(self.parts, self.reading.sources)
            self.streams = [
                StreamedDataset(p, self.tokenizer, self.reading, self.corpus.held_out, order) for p in sources
            ]
            return MixedStream(self.streams, shares) if shares else self.streams[0]
        if shares:
            return MixedDataset([self.corpus.rows(f"train-{number}") for number in range(len(shares))], shares, seed)
        return self.first_rows("train", plan.data.max_train_samples)

    def mixture(self, plan: PretrainPlan, tokens: float) -> list[dict[str, Any]]:
        """What a run of that many tokens reads of each source. A stream's epochs are known only if it is short."""
        summary, weights, sources = self.summary, plan.data.train_weights or [], []
        for number, (name, weight) in enumerate(zip(as_list(plan.run.train_file or ()), weights, strict=True)):
            epochs = tokens / self.row_tokens * weight / sum(weights) / summary["rows"][f"train-{number}"]
            known = None if summary["head_of_stream_only"] else epochs
            sources.append({"name": name, "tokens": round(epochs * summary["source_tokens"][number]), "epochs": known})
        return sources

    @property
    def row_tokens(self) -> float:
        """The mean, framing included."""
        return (self.summary["train_tokens"] + self.summary["train_framing"]) / self.summary["train_rows"]
