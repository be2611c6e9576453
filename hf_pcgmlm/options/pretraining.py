"""The options of the commands for masked LMs and their tokenizers."""

import os
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from ..errors import UsageError
from ..utils.paths import as_list
from .base import Options, ReadOptions, Values, check_at_least, check_choice, check_dropout, internal, option
from .defaults import SIZES, SMALLEST_VOCABULARY, Size
from .prepared import NEW_TOKENIZER_OPTIONS, PreparedFolder
from .record import PATH_OPTIONS, SECRETS, Resume
from .training import PREPARED, USER, TrainingOptions

OBJECTIVES = ("mlm", "electra", "t5")  # the first is the default
TOKENIZER_TYPES = ("wordpiece", "bpe", "unigram", "char", "kmer")
INITS = ("vectors", "neighbours", "normal")


@dataclass(frozen=True)
class SequenceOptions(Options):
    max_seq_length: int | None = option(
        None, "Tokens per sequence, special tokens included. By default 128; eval takes the model's training length."
    )
    line_by_line: bool = option(False, "Start a new sequence with each document, instead of joining documents.")
    packing: str = option(
        "stream", "How documents share a sequence: 'stream' joins them, and 'documents' keeps attention within each."
    )

    @property
    def fit_documents(self) -> bool:
        return self.packing == "documents"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("packing", self.packing, ("stream", "documents"))
        if self.fit_documents and self.line_by_line:
            raise UsageError("packing documents puts several documents in a sequence; drop it, or line_by_line")
        check_at_least(self, max_seq_length=2)


@dataclass(frozen=True)
class DataOptions(Options):
    train_weights: list[float] | None = option(
        None, "Each train_file's share of the sequences. An epoch is one pass over the first."
    )
    dataset_name: str | None = option(None, "A dataset on the Hub, instead of train_file.")
    dataset_config_name: str | None = option(None, "That dataset's configuration.")
    streaming: bool = option(False, "Read the text while training, for a corpus too large to prepare. Needs max_steps.")
    prepared_characters: int | None = option(
        None, "How much of a stream is prepared ahead, for its tokenizer and its validation set. By default 16 million."
    )
    pad_to_max_length: bool = option(False, "Pad every batch to max_seq_length.")
    max_train_samples: int | None = option(None, "Train on this many sequences only.")
    max_eval_samples: int | None = option(None, "Evaluate on this many sequences only.")
    cache_dir: str | None = option(None, "Where downloads and tokenized text go. By default, Hugging Face's caches.")
    overwrite_cache: bool = option(False, "Tokenize the text again even if it is cached.")
    preprocessing_num_workers: int | None = option(None, "Threads that tokenize. By default, one per core.")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_at_least(
            self, max_train_samples=1, max_eval_samples=1, preprocessing_num_workers=1, prepared_characters=1
        )
        if not all(0 < weight < float("inf") for weight in self.train_weights or ()):
            raise UsageError(f"train_weights must all be above 0, got {self.train_weights}")
        if self.train_weights and self.max_train_samples:
            raise UsageError("max_train_samples does not go with train_weights; limit the run with max_steps")
        if self.dataset_config_name and not self.dataset_name:
            raise UsageError("dataset_config_name needs dataset_name")
        if self.streaming and self.max_train_samples:
            raise UsageError("max_train_samples does not go with streaming; limit the run with max_steps")


@dataclass(frozen=True)
class TokenizerOptions(Options):
    tokenizer_name: str | None = option(
        None, "A tokenizer to use. By default the pretrained model's own, or a new one that is trained on the text."
    )
    tokenizer_type: str | None = option(
        None,
        f"The kind to train: {', '.join(TOKENIZER_TYPES)}. By default it suits the text, or is the model's own.",
    )
    vocab_size: int | None = option(
        None, "The size of a new vocabulary, or the size to trim a pretrained model's vocabulary to."
    )
    do_lower_case: bool | None = option(
        None, "Whether a new tokenizer lowercases. By default wordpiece and unigram do."
    )
    strip_accents: bool | None = option(
        None, "Whether a new tokenizer drops accents and vowel marks. By default it does not."
    )
    kmer_size: int | None = option(None, "Letters per token, for kmer. By default it follows vocab_size.")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("tokenizer_type", self.tokenizer_type, TOKENIZER_TYPES)
        check_at_least(self, vocab_size=SMALLEST_VOCABULARY, kmer_size=1)
        if self.kmer_size and self.tokenizer_type != "kmer":
            raise UsageError("kmer_size needs tokenizer_type kmer")
        self._refuse_with("tokenizer_name", *NEW_TOKENIZER_OPTIONS)

    @property
    def tokenizer_kind(self) -> str:
        return self.tokenizer_type or TOKENIZER_TYPES[0]

    @property
    def lower_case(self) -> bool:
        return self.tokenizer_kind in ("wordpiece", "unigram") if self.do_lower_case is None else self.do_lower_case

    def _refuse_with(self, deciding: str, *excluded: str) -> None:
        for name in excluded:
            if getattr(self, deciding) and getattr(self, name) is not None:
                raise UsageError(f"{name} cannot be set along with {deciding}, which settles it")


@dataclass(frozen=True)
class ModelOptions(TokenizerOptions):
    objective: str = option(OBJECTIVES[0], f"One of {', '.join(OBJECTIVES)}.")
    model_name_or_path: str | None = option(
        None, "Continue from this pretrained model. By default a new one is trained."
    )
    size: str | None = option(None, f"A new model's size: {', '.join(SIZES)}. By default tiny.")
    num_layers: int | None = option(
        None, "A new model's depth, which by default follows size. A pretrained model keeps its first layers."
    )
    context_length: int | None = option(
        None, "Learn sequences of this length, in the last part of a new model's run or all of a pretrained one's."
    )
    dropout: float | None = option(
        None, "By default 0, or 0.1 beyond eight epochs. A pretrained model is saved with its original value."
    )
    freeze_encoder_steps: int | None = option(
        None, "For this many steps, train only a pretrained model's head, and its embeddings if some are new."
    )
    model_type: str | None = option(None, "A new model's architecture, such as bert. By default modernbert.")
    init: str | None = option(
        None, f"A new model's initialization: {', '.join(INITS)}. By default the first that suits the model."
    )
    config_name: str | None = option(None, "A config to build a new model from, instead of size and model_type.")
    config_overrides: str | None = option(None, "Changes to the config, such as hidden_size=192,num_attention_heads=3.")
    add_tokens: str | None = option(
        None, "Words to add to a pretrained vocabulary: a number, or a file with one per line."
    )
    use_fast_tokenizer: bool = option(True, "Passed to AutoTokenizer as use_fast.")
    model_revision: str = option("main", "A branch, tag or commit on the Hub.")
    token: str | None = option(None, "For private Hub repositories.")
    trust_remote_code: bool = option(False, "Must stay false: no code from a model directory is run.")
    dtype: str = option("float32", "The type of the weights: float32, bfloat16, float16 or auto.")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("objective", self.objective, OBJECTIVES)
        check_choice("size", self.size, SIZES)
        check_choice("init", self.init, INITS)
        check_choice("dtype", self.dtype, ("float32", "bfloat16", "float16", "auto"))
        check_at_least(self, num_layers=1, context_length=2)
        check_dropout(self.dropout)
        if self.trust_remote_code:
            raise UsageError("trust_remote_code is not supported; load that model in Python and use PCGMLMTrainer")
        if self.add_tokens is not None and not self.model_name_or_path:
            raise UsageError("add_tokens needs model_name_or_path; a new model gets a tokenizer made for its text")
        if self.add_tokens is not None and not (str(self.add_tokens).isdecimal() or os.path.isfile(self.add_tokens)):
            raise UsageError(f"add_tokens takes a number or a file, and {self.add_tokens} is neither")
        self._refuse_with("model_name_or_path", "size", "model_type", "init", "config_name")
        self._refuse_with("config_name", "size", "num_layers", "dropout", "model_type")
        check_at_least(self, freeze_encoder_steps=0)
        if self.model_name_or_path:
            self._check_adaptation()
        elif self.freeze_encoder_steps:
            raise UsageError("freeze_encoder_steps protects pretrained weights, so it needs model_name_or_path")

    def _check_adaptation(self) -> None:
        for name in ("do_lower_case", "strip_accents"):
            if getattr(self, name) is not None and not self.tokenizer_type:
                raise UsageError(f"{name} is for a new tokenizer; add --tokenizer_type to replace the model's own")
        if self.add_tokens is not None and (self.vocab_size or self.tokenizer_type):
            raise UsageError("add_tokens extends the model's vocabulary; drop it, or vocab_size and tokenizer_type")
        if self.reshapes or self.freeze_encoder_steps:
            self.check_can_reshape()

    def check_can_reshape(self) -> None:
        if self.objective != "mlm":
            raise UsageError(
                f"with the objective {self.objective}, a pretrained model keeps its vocabulary and trains all layers"
            )

    @property
    def preset(self) -> Size:
        size = SIZES[self.size or "tiny"]
        return replace(size, layers=self.num_layers or size.layers)

    @property
    def tokenizer_source(self) -> str | None:
        """Where the run's tokenizer is stored; None if the run makes it from the text."""
        return None if self.vocab_size or self.tokenizer_type else self.tokenizer_name or self.model_name_or_path

    @property
    def reshapes(self) -> bool:
        """Do these options by themselves change a pretrained model's vocabulary or depth?"""
        return bool(self.model_name_or_path and (self.vocab_size or self.tokenizer_type or self.num_layers))

    @property
    def trims(self) -> bool:
        return bool(self.model_name_or_path and self.vocab_size and not self.tokenizer_type)

    @property
    def adds_words(self) -> bool:
        return bool(self.add_tokens or self.tokenizer_name)

    @property
    def config_source(self) -> str | None:
        return self.model_name_or_path or self.config_name


@dataclass(frozen=True)
class MaskingOptions(Options):
    """None leaves the collator's default."""

    mlm_probability: float | None = option(
        None, "The mask rate: the share of tokens to predict. By default 0.3 in train, else 0.15."
    )
    final_mlm_probability: float | None = option(None, "Move the mask rate linearly to this one during training.")
    eval_mlm_probability: float | None = option(None, "The mask rate in evaluation. By default 0.15 in train.")
    mask_replace_prob: float | None = option(None, "The share of selected tokens replaced by [MASK]. By default 0.8.")
    random_replace_prob: float | None = option(
        None, "The share replaced by a random token. By default 0.1, or less if mask_replace_prob leaves less."
    )
    random_from: str | None = option(
        None, "Draw random replacements from 'all' tokens (the default), or 'regular' ones only."
    )
    whole_word_mask: bool | None = option(None, "Mask whole words.")
    span_mask: bool | None = option(None, "Mask spans of 1 to 10 words, as SpanBERT does.")
    exact_count: bool | None = option(None, "Mask a fixed number of tokens per sequence, as the original BERT did.")
    max_predictions: int | None = option(None, "Mask at most this many tokens per sequence.")
    static: bool | None = option(None, "Use the same masks in every epoch.")
    noise_density: float | None = option(None, "For t5: the share of tokens to remove. By default 0.15.")
    mean_noise_span_length: float | None = option(None, "For t5: the mean length of a span. By default 3.")

    @property
    def masking(self) -> dict[str, Any]:
        return self.values_of(MaskingOptions)


@dataclass(frozen=True)
class PretrainOptions(MaskingOptions, ModelOptions, SequenceOptions, DataOptions, TrainingOptions):
    command, default_output_dir = "train", "ckpt"
    fixed_on_resume = (
        *TrainingOptions.fixed_on_resume,
        *(set(ModelOptions.names()) - {*PATH_OPTIONS, *SECRETS, "use_fast_tokenizer", "model_revision"}),
        "train_weights",
    )

    budget: str | None = option(
        None, "A time such as 90s, 10m or 8h. Chooses the size and the number of steps that fill it on this machine."
    )
    max_seq_length: int = option(None, "Tokens per sequence, special tokens included. By default 128.")
    word_rule: str | None = internal()  # how a new tokenizer splits words: "letters", or None for BERT's rule
    compose_characters: bool = internal(True)  # whether a new tokenizer normalizes to NFC
    interleave_streams: bool = internal(True)  # whether a stream draws from all over its sources

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dataset_name is not None and self.train_file is not None:
            raise UsageError("give train_file or dataset_name, not both")
        weights = self.train_weights
        if weights and not self.prepared and len(weights) != len(as_list(self.train_file or ())):
            raise UsageError(f"train_weights needs one number for each train_file, and has {len(weights)}")

    @classmethod
    def _given_layers(cls, user: Values, resume: Resume | None) -> dict[str, Values]:
        recorded = resume.options if resume else {}
        if (prepared := PreparedFolder.find({**recorded, **user}.get("train_file"))) is None:
            return {USER: user}
        prepared.check_files()
        kept, added = prepared.apply(user, resuming=bool(resume and resume.has_all_options))
        return {PREPARED: added, USER: kept}

    @cached_property
    def prepared(self) -> PreparedFolder | None:
        """The folder that `pcgmlm prepare` wrote, if that is what the run trains on."""
        return PreparedFolder.find(self.train_file)

    @property
    def on_builtin_corpus(self) -> bool:
        return self.train_file is None and self.dataset_name is None

    @property
    def saves_model(self) -> bool:
        """Whether the run saves a model. One that was trimmed or cut is saved even without training."""
        return self.do_train or self.reshapes

    @property
    def hub(self) -> dict[str, str | None]:
        """The keywords of `from_pretrained` that say how to reach the Hub."""
        return {"cache_dir": self.cache_dir, "revision": self.model_revision, "token": self.token}


PREPARE_OPTIONS = (
    *("train_file", "validation_file", "validation_split_percentage", "train_weights", "dataset_name"),
    *("dataset_config_name", "cache_dir", "overwrite_cache", "preprocessing_num_workers", "budget"),
    *("objective", "size", "model_name_or_path", "add_tokens", "use_fast_tokenizer", "model_revision", "token"),
    *SequenceOptions.names(),
    *ReadOptions.names(),
    *TokenizerOptions.names(),
)


@dataclass(frozen=True)
class InspectTokenizerOptions(TokenizerOptions, ReadOptions):
    output_dir: str | None = option(None, "Save the tokenizer here, for tokenizer_name of a run.")


@dataclass(frozen=True)
class EvalOptions(MaskingOptions, SequenceOptions, ReadOptions):
    seed: int = option(42, "The seed of the masks.")
    batch_size: int = option(16, "Sequences per batch; the result does not depend on it.")
    baseline: str | None = option(None, "Another masked LM to score on the same masked positions.")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_at_least(self, batch_size=1)


@dataclass(frozen=True)
class PreviewOptions(MaskingOptions, ReadOptions):
    seed: int = option(42, "The seed of the masks.")
    epoch: int = option(0, "The epoch whose masks to show. By default 0.")
    objective: str = option(OBJECTIVES[0], "t5 shows span corruption.")
    max_seq_length: int = option(128, "A longer document continues in another sequence.")
    rows: int = option(10, "How many sequences to list. The shares are measured on all.")
    html: str | None = option(None, "Also write a self-contained page to this file.")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("objective", self.objective, OBJECTIVES)
        check_at_least(self, rows=0)
