"""The tokenizer, the datasets and the collator of a pretraining run. The text is prepared once for all processes."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache

import numpy as np
from datasets import Dataset
from torch import Tensor
from torch.utils.data import IterableDataset
from transformers import PreTrainedTokenizerBase, TrainingArguments

from ...config.options import TokenizerOptions
from ...config.prepared import PreparedFolder
from ...config.resolve import PretrainConfig
from ...data.collators.base import SeededCollator
from ...data.corpus.builtin import BuiltinPart
from ...data.corpus.mixing import MixedDataset, MixedStream
from ...data.corpus.prepare import Corpus, CorpusSpec, cache_folder, grouped, prepare
from ...data.corpus.streaming import StreamedDataset
from ...data.reading.sources import Part, file_parts, hub_parts, saved_validation_parts
from ...data.tokenizing.coverage import STOP_ABOVE
from ...data.tokenizing.domain_words import AddedWords
from ...data.tokenizing.kinds import TokenizerSpec
from ...data.tokenizing.wordpiece import train_wordpiece
from ...errors import UsageError
from ...model.init.vectors import MOST_TOKENS, word_vectors
from ...model.io.loading import has_tokenizer, load_tokenizer
from ...objectives import objective_named
from ...training.arguments import data_seed, sampling_strategy
from ...training.distributed import broadcast, cpu_group
from ...utils.paths import InMemory, Paths, as_list
from .new_tokens import add_words


def tokenizer_spec(options: TokenizerOptions, default_vocab_size: int) -> TokenizerSpec:
    size = options.vocab_size or default_vocab_size
    return TokenizerSpec(
        size, options.tokenizer_kind, options.lower_case, bool(options.strip_accents), options.kmer_size
    )


def named_tokenizer(config: PretrainConfig) -> PreTrainedTokenizerBase | None:
    """Load the tokenizer that the options name. Returns None where the run trains or trims one."""
    source = config.model.tokenizer_source
    return load_tokenizer(source, {**config.hub, "use_fast": config.model.use_fast_tokenizer}) if source else None


@cache
def placeholder_tokenizer(sentinels: int) -> PreTrainedTokenizerBase:
    """Return a stand-in for a tokenizer that is yet to be trained. Its special tokens suffice to time a model."""
    return train_wordpiece(["a"], 1000, True, sentinels)


def build_collator(config: PretrainConfig, tokenizer: PreTrainedTokenizerBase) -> SeededCollator:
    multiple = config.max_seq_length if config.data.pad_to_max_length else None
    objective = objective_named(config.model.objective)
    return objective.collator(
        tokenizer, vars(config.masking), config.sequence.fit_documents, pad_to_multiple_of=multiple
    )


def corpus_spec(config: PretrainConfig) -> CorpusSpec:
    sentinels = objective_named(config.model.objective).sentinels
    spec = replace(tokenizer_spec(config.model, 0), sentinels=sentinels, word_rule=config.values.get("word_rule"))
    spec = replace(spec, composes=not config.sources.from_older_release)
    return CorpusSpec(
        config.read,
        config.max_seq_length,
        config.sequence.line_by_line,
        config.run.validation_split_percentage / 100,
        config.data.streaming,
        None if config.model.tokenizer_source or config.model.trims else spec,
        config.sequence.fit_documents,
        trim_to=config.model.vocab_size if config.model.trims else None,
        interleaves=config.data.streaming and config.sources.interleaves_streams,
    )


def _on_first_process(args: TrainingArguments, work: Callable[[], str]) -> str:
    """Do the work on the first process. The others wait for its result, however long that takes."""
    cpu_group()
    return broadcast(work() if args.process_index == 0 else "")


def find_parts(config: PretrainConfig, args: TrainingArguments) -> tuple[list[Part], list[Part]]:
    """The files or dataset splits to train on, and those to validate on."""
    run, data = config.run, config.data
    if config.sources.prepared:
        return [], []
    if (name := data.dataset_name) is not None:

        def load() -> tuple[list[Part], list[Part]]:
            hub = {"cache_dir": data.cache_dir, "token": config.model.token}
            return hub_parts(name, data.dataset_config_name, data.streaming, **hub)

        if args.world_size > 1:  # so that it is downloaded once
            _on_first_process(args, lambda: str(len(load())))
        train, validation = load()
    elif run.train_file is not None:
        train, validation = file_parts(run.train_file, config.read), saved_validation_parts(run.train_file)
    else:
        train, validation = [BuiltinPart()], []
    if run.validation_file is not None:
        validation = file_parts(run.validation_file, config.read, validation=True)
    return train, validation


def _parts_per_path(paths: Paths | None, config: PretrainConfig, parts: list[Part]) -> tuple[int, ...]:
    """Return how many of the parts each path has, or nothing if some file is named twice."""
    names = [paths] if isinstance(paths, InMemory) else as_list(paths or ())
    counts = tuple(len(file_parts(name, config.read, validation=True)) for name in names)
    return counts if sum(counts) == len(parts) else ()


class PretrainingData:
    def __init__(self, config: PretrainConfig, args: TrainingArguments, parts: tuple[list[Part], list[Part]]) -> None:
        self.options = config.data
        self.added_words: AddedWords | None = None
        self.train_parts, self.validation_parts = parts
        self.train_names, self.validation_names = (
            as_list(config.run.train_file or ()),
            as_list(config.run.validation_file or ()),
        )
        if config.sources.prepared:
            self._open_prepared(config, config.sources.prepared)
        else:
            self._prepare(config, args)
        self.summary = self.corpus.summary
        if not config.checkpoint:
            self._check_little_is_lost(bool(config.model.strip_accents))
        self.streams: list[StreamedDataset] = []
        self.train = self._train_dataset(args, bool(config.values.get("dataloader_num_workers")))
        self._vectors: Tensor | None = None

    def _prepare(self, config: PretrainConfig, args: TrainingArguments) -> None:
        """The first process prepares the text. The others open its work, or repeat it on a node with its own disk."""
        trims = config.model.trims
        tokenizer = load_tokenizer(config.model.source, config.hub) if trims else named_tokenizer(config)
        mixed = _parts_per_path(config.run.train_file, config, self.train_parts) if config.data.train_weights else ()
        if config.data.train_weights and not mixed:
            raise UsageError("with train_weights, no file may be in two of the train_file arguments")
        scored = _parts_per_path(config.run.validation_file, config, self.validation_parts)
        self.spec = replace(corpus_spec(config), sources=mixed, validation_sources=scored if len(scored) > 1 else ())
        if wanted := config.model.add_tokens:  # from the first source, since the others are only replayed
            first_source = grouped(self.train_parts, mixed)[0]
            tokenizer, self.added_words = add_words(tokenizer, str(wanted), first_source, self.spec)

        def prepared(overwrite: bool) -> Corpus:
            parts, workers = (self.train_parts, self.validation_parts), config.data.preprocessing_num_workers
            return prepare(*parts, tokenizer, self.spec, config.data.cache_dir, overwrite, workers=workers)

        key = _on_first_process(args, lambda: prepared(config.data.overwrite_cache).folder.name)
        folder = cache_folder(config.data.cache_dir, key)
        self.corpus = Corpus(folder) if folder.exists() else prepared(overwrite=False)
        self.tokenizer = self.corpus.trained_tokenizer() if tokenizer is None or trims else tokenizer

    def _open_prepared(self, config: PretrainConfig, prepared: PreparedFolder) -> None:
        self.train_names, self.validation_names = prepared.manifest.train_names, prepared.manifest.validation_names
        self.corpus = Corpus(prepared.path)
        stored = self.corpus.trained_tokenizer()
        self.tokenizer = named_tokenizer(config) or stored
        if (source := config.model.model_name_or_path) and prepared.manifest.tokenizer != "given":
            own = load_tokenizer(source, config.hub) if has_tokenizer(source) else stored
            if len(self.tokenizer) != len(stored) or not own.get_vocab().items() <= stored.get_vocab().items():
                raise UsageError(f"{prepared.path} was prepared with another tokenizer than that of {source}")

    def _check_little_is_lost(self, strips_accents: bool) -> None:
        if self.summary["lost_share"] - strips_accents * self.summary["marks_share"] > STOP_ABOVE:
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

    def sample_sequences(self, count: int, length: int) -> list[list[int]]:
        """The first `length` tokens of some training sequences, spread evenly over the first source."""
        dataset: Dataset = self.split("train-0" if self.options.train_weights else "train")
        chosen = np.unique(np.linspace(0, len(dataset), count, endpoint=False, dtype=int))
        return [dataset.data.column("input_ids")[index].as_py()[:length] for index in chosen]

    def word_vectors(self, vocab_size: int, width: int) -> Tensor:
        """Return co-occurrence vectors of the training text. They are cached, since a budget builds its model twice."""
        if self._vectors is None:
            self._vectors = word_vectors(self._token_sample(), vocab_size, width)
        return self._vectors

    def share_read(self, tokens: float) -> float | None:
        """Return the share of a stream that a run of this many tokens reads, or None if its size is unknown."""
        summary = self.summary
        text_share = summary["train_tokens"] / (summary["train_tokens"] + summary["train_framing"])
        return min(1.0, tokens * text_share / summary["stream_tokens"]) if "stream_tokens" in summary else None

    def mixture(self, tokens: float) -> list[dict[str, object]]:
        """How much of each source a run of this many tokens reads. A stream's epochs are known only if it is short."""
        summary, weights, sources = self.summary, self.options.train_weights or [], []
        for number, (name, weight) in enumerate(zip(self.train_names, weights, strict=True)):
            epochs = tokens / self.mean_length * weight / sum(weights) / summary["rows"][f"train-{number}"]
            known = None if summary["head_of_stream_only"] else epochs
            sources.append({"name": name, "tokens": round(epochs * summary["source_tokens"][number]), "epochs": known})
        return sources
