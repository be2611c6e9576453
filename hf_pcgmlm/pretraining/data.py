"""The tokenizer, the datasets and the collator of a pretraining run. The text is prepared once for all processes."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from datasets import Dataset
from torch import Tensor
from torch.utils.data import IterableDataset
from transformers import PreTrainedTokenizerBase, TrainingArguments

from ..data.collators.base import SeededCollator
from ..data.corpus.passages import BuiltinPart
from ..data.corpus.prepare import SAMPLE_CHARS, Corpus, CorpusSpec, cache_folder, grouped, prepare
from ..data.corpus.streaming import MixedDataset, MixedStream, StreamedDataset
from ..data.tokenizing.encoder import STOP_ABOVE, Sampler
from ..data.tokenizing.kinds import TokenizerSpec, train_wordpiece
from ..data.tokenizing.matching import AddedWords, add_whole_words, saving_most
from ..errors import UsageError
from ..model.initialization import MOST_TOKENS, word_vectors
from ..options.prepared import PreparedFolder
from ..options.pretraining import PretrainOptions, TokenizerOptions
from ..readers.lines import read_lines
from ..readers.sources import Part, file_parts, hub_parts, saved_validation_parts
from ..training.arguments import data_seed, sampling_strategy
from ..training.devices import broadcast, cpu_group
from ..training.objectives import objective_named
from ..utils.paths import InMemory, Paths, as_list
from .config import InitialCheckpoints

Parts = tuple[list[Part], list[Part]]  # the files or dataset splits to train on, and those to validate on


def tokenizer_spec(options: TokenizerOptions, default_vocab_size: int) -> TokenizerSpec:
    size = options.vocab_size or default_vocab_size
    return TokenizerSpec(
        size, options.tokenizer_kind, options.lower_case, bool(options.strip_accents), options.kmer_size
    )


@cache
def placeholder_tokenizer(sentinels: int) -> PreTrainedTokenizerBase:
    """Return a stand-in for a tokenizer that is yet to be trained. Its special tokens suffice to time a model."""
    return train_wordpiece(["a"], 1000, True, sentinels)


def build_collator(options: PretrainOptions, tokenizer: PreTrainedTokenizerBase) -> SeededCollator:
    multiple = options.max_seq_length if options.pad_to_max_length else None
    objective = objective_named(options.objective)
    return objective.collator(tokenizer, options.masking, options.fit_documents, pad_to_multiple_of=multiple)


def corpus_spec(options: PretrainOptions) -> CorpusSpec:
    sentinels = objective_named(options.objective).sentinels
    spec = replace(tokenizer_spec(options, 0), sentinels=sentinels, word_rule=options.word_rule)
    spec = replace(spec, composes=options.compose_characters)
    return CorpusSpec(
        options.read,
        options.max_seq_length,
        options.line_by_line,
        options.validation_split_percentage / 100,
        options.streaming,
        None if options.tokenizer_source or options.trims else spec,
        options.fit_documents,
        trim_to=options.vocab_size if options.trims else None,
        interleaves=options.streaming and options.interleave_streams,
        prepared_characters=options.prepared_characters,
    )


def _on_first_process(args: TrainingArguments, work: Callable[[], str]) -> str:
    """Do the work on the first process. The others wait for its result, however long that takes."""
    cpu_group()
    return broadcast(work() if args.process_index == 0 else "")


def find_parts(options: PretrainOptions, args: TrainingArguments) -> Parts:
    if options.prepared:
        return [], []
    if (name := options.dataset_name) is not None:

        def load() -> Parts:
            hub = {"cache_dir": options.cache_dir, "token": options.token}
            return hub_parts(name, options.dataset_config_name, options.streaming, **hub)

        if args.world_size > 1:  # so that it is downloaded once
            _on_first_process(args, lambda: str(len(load())))
        train, validation = load()
    elif options.train_file is not None:
        train, validation = file_parts(options.train_file, options.read), saved_validation_parts(options.train_file)
    else:
        train, validation = [BuiltinPart()], []
    if options.validation_file is not None:
        validation = file_parts(options.validation_file, options.read, validation=True)
    return train, validation


def _parts_per_path(paths: Paths | None, options: PretrainOptions, parts: list[Part]) -> tuple[int, ...]:
    """Return how many of the parts each path has, or nothing if some file is named twice."""
    names = [paths] if isinstance(paths, InMemory) else as_list(paths or ())
    counts = tuple(len(file_parts(name, options.read, validation=True)) for name in names)
    return counts if sum(counts) == len(parts) else ()


def _listed_words(path: Path) -> Iterator[str]:
    """A word or a phrase on each line. A frequency list's count, after a tab, is not part of the word."""
    for number, line in read_lines(path, None):
        word, _, count = map(str.strip, line.strip().partition("\t"))
        if count and not count.isdecimal():
            raise UsageError(f"{path}, line {number}: only a count may follow a tab; list one word per line")
        if word:
            yield word


def add_words(
    tokenizer: PreTrainedTokenizerBase, wanted: str, parts: Sequence[Part], reading: CorpusSpec
) -> tuple[PreTrainedTokenizerBase, AddedWords]:
    """`wanted` is how many words to learn from the text, or a file that lists them."""
    if not wanted.isdecimal():
        return add_whole_words(tokenizer, list(_listed_words(Path(wanted))))
    sampler = Sampler(sum(map(len, reading.surveyed(parts))), SAMPLE_CHARS)
    if not all(isinstance(text, str) for text in sampler.watch(reading.surveyed(parts))):
        raise UsageError("the data holds token ids, so add_tokens has no words to learn")
    return add_whole_words(tokenizer, saving_most(tokenizer, sampler.texts, int(wanted)))


class PretrainingData:
    def __init__(
        self, options: PretrainOptions, initial: InitialCheckpoints, args: TrainingArguments, parts: Parts
    ) -> None:
        self.options = options
        self.added_words: AddedWords | None = None
        self.train_parts, self.validation_parts = parts
        self.train_names, self.validation_names = (
            as_list(options.train_file or ()),
            as_list(options.validation_file or ()),
        )
        if options.prepared:
            self._open_prepared(options, initial, options.prepared)
        else:
            self._prepare(options, initial, args)
        self.summary = self.corpus.summary
        if not options.checkpoint:
            self._check_little_is_lost(bool(options.strip_accents))
        self.streams: list[StreamedDataset] = []
        self.train = self._train_dataset(args, bool(options.dataloader_num_workers))

    def _prepare(self, options: PretrainOptions, initial: InitialCheckpoints, args: TrainingArguments) -> None:
        """The first process prepares the text. The others open its work, or repeat it on a node with its own disk."""
        trims = options.trims
        tokenizer = initial.own_tokenizer if trims else initial.named_tokenizer(options)
        mixed = _parts_per_path(options.train_file, options, self.train_parts) if options.train_weights else ()
        if options.train_weights and not mixed:
            raise UsageError("with train_weights, no file may be in two of the train_file arguments")
        scored = _parts_per_path(options.validation_file, options, self.validation_parts)
        self.spec = replace(corpus_spec(options), sources=mixed, validation_sources=scored if len(scored) > 1 else ())
        if wanted := options.add_tokens:  # from the first source, since the others are only replayed
            first_source = grouped(self.train_parts, mixed)[0]
            tokenizer, self.added_words = add_words(tokenizer, str(wanted), first_source, self.spec)

        def prepared(overwrite: bool) -> Corpus:
            parts, workers = (self.train_parts, self.validation_parts), options.preprocessing_num_workers
            return prepare(*parts, tokenizer, self.spec, options.cache_dir, overwrite, workers=workers)

        key = _on_first_process(args, lambda: prepared(options.overwrite_cache).folder.name)
        folder = cache_folder(options.cache_dir, key)
        self.corpus = Corpus(folder) if folder.exists() else prepared(overwrite=False)
        self.tokenizer = self.corpus.trained_tokenizer() if tokenizer is None or trims else tokenizer

    def _open_prepared(self, options: PretrainOptions, initial: InitialCheckpoints, prepared: PreparedFolder) -> None:
        self.train_names, self.validation_names = prepared.manifest.train_names, prepared.manifest.validation_names
        self.corpus = Corpus(prepared.path)
        stored = self.corpus.trained_tokenizer()
        self.tokenizer = initial.named_tokenizer(options) or stored
        if (source := initial.model) and prepared.manifest.tokenizer != "given":
            own = initial.own_tokenizer or stored
            if len(self.tokenizer) != len(stored) or not own.get_vocab().items() <= stored.get_vocab().items():
                raise UsageError(f"{prepared.path} was prepared with another tokenizer than that of {source}")

    def _check_little_is_lost(self, strips_accents: bool) -> None:
        lost_on_purpose = self.summary["marks_share"] if strips_accents else 0
        if self.summary["lost_share"] - lost_on_purpose > STOP_ABOVE:
            raise UsageError(self.summary["warnings"][0])
        if not self.summary["learnable_tokens"]:
            raise UsageError("every token is unknown or special, so there is nothing to learn; check --tokenizer_name")

    def split(self, name: str, limit: int | None = None) -> Dataset | None:
        """`train`, `validation`, or one source of either, such as `train-1`. None where it is empty."""
        dataset = self.corpus.rows(name)
        return dataset if dataset is None or not limit else dataset.select(range(min(limit, len(dataset))))

    def _train_dataset(self, args: TrainingArguments, background: bool) -> Dataset | MixedDataset | IterableDataset:
        weights = self.options.train_weights or []
        shares = [weight / sum(weights) for weight in weights]
        if self.options.streaming:
            seed = None if sampling_strategy(args) == "sequential" else data_seed(args)
            workers = self.options.preprocessing_num_workers
            for parts in grouped(self.train_parts, self.spec.sources):
                self.streams.append(
                    StreamedDataset(parts, self.tokenizer, self.spec, self.corpus.held_out, seed, workers, background)
                )
            return MixedStream(self.streams, shares) if shares else self.streams[0]
        if shares:
            return MixedDataset(
                [self.split(f"train-{number}") for number in range(len(shares))], shares, data_seed(args)
            )
        return self.split("train", self.options.max_train_samples)

    @property
    def has_several_validation_sets(self) -> bool:
        return "validation-0" in self.summary["rows"]

    @property
    def examples(self) -> int | None:
        """The training sequences in an epoch; None for a stream."""
        return None if isinstance(self.train, IterableDataset) else len(self.train)

    @property
    def epoch_size(self) -> float:
        """The training sequences in an epoch; infinite for a stream that was not read to its end."""
        return self.examples or (math.inf if self.summary["head_of_stream_only"] else self.summary["train_rows"])

    @property
    def mean_length(self) -> float:
        """Tokens per training sequence, special tokens included."""
        return (self.summary["train_tokens"] + self.summary["train_framing"]) / self.summary["train_rows"]

    def _token_sample(self) -> np.ndarray:
        """Stretches of the training text, spread evenly over each source."""
        weights, stretches = self.options.train_weights or [1.0], []
        for number, weight in enumerate(weights):
            dataset: Dataset = self.split(
                f"train-{number}" if self.options.train_weights else "train", self.options.max_train_samples
            )
            chunks = dataset.data.column("input_ids").chunks
            share = min(1.0, MOST_TOKENS * weight / sum(weights) / (len(dataset) * self.mean_length))
            kept = np.linspace(0, len(chunks), math.ceil(share * len(chunks)), endpoint=False, dtype=int)
            stretches += [chunks[index].flatten().to_numpy() for index in kept]
        return np.concatenate(stretches)

    def sample(self, count: int) -> list[dict[str, Any]]:
        """Return up to this many training sequences, spread evenly over the first source."""
        dataset: Dataset = self.split("train-0" if self.options.train_weights else "train")
        return [dataset[int(i)] for i in np.unique(np.linspace(0, len(dataset), count, endpoint=False, dtype=int))]

    def word_vectors(self, vocab_size: int, width: int) -> Tensor:
        """Return co-occurrence vectors of the training text."""
        return word_vectors(self._token_sample(), vocab_size, width)

    def streamed(self, tokens: float) -> dict[str, object]:
        """Return what a run of this many tokens has read of a stream. Its share is None if the size is unknown."""
        summary, counts = self.summary, [stream.tally for stream in self.streams]
        text_share = summary["train_tokens"] / (summary["train_tokens"] + summary["train_framing"])
        return {
            "documents": sum(each.documents for each in counts),
            "skipped": dict(sum((each.skipped for each in counts), Counter())),
            "share": min(1.0, tokens * text_share / summary["stream_tokens"]) if "stream_tokens" in summary else None,
        }

    def mixture(self, tokens: float) -> list[dict[str, object]]:
        """How much of each source a run of this many tokens reads. A stream's epochs are known only if it is short."""
        summary, weights, sources = self.summary, self.options.train_weights or [], []
        for number, (name, weight) in enumerate(zip(self.train_names, weights, strict=True)):
            epochs = tokens / self.mean_length * weight / sum(weights) / summary["rows"][f"train-{number}"]
            known = None if summary["head_of_stream_only"] else epochs
            sources.append({"name": name, "tokens": round(epochs * summary["source_tokens"][number]), "epochs": known})
        return sources
