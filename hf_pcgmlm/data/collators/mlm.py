"""The masked-LM collator, and one masked batch straight from text."""

import warnings
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, fields
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from transformers import DataCollatorForLanguageModeling, PreTrainedTokenizerBase

from ...errors import UsageError
from ...masking.engine import NO_POOL, NO_WORDS, mask_rows
from ...masking.functions import mlm_mask
from ...masking.recipe import IGNORE, Recipe, check_share
from ...pcg32 import RandomSource
from ..tokenizing.vocabulary import Vocabulary
from .base import EVAL_EPOCH, SeededCollator
from .padding import Padded, flatten, pad_examples, split_documents

_MANY_SPECIALS = 0.05
_RECIPE = tuple(field.name for field in fields(Recipe))
_EXTRA_RATES = ("final_mlm_probability", "eval_mlm_probability")
_checked_recipe = lru_cache(maxsize=16, typed=True)(Recipe)  # a user may change a setting between batches


@dataclass
class PCGMLMCollator(SeededCollator, DataCollatorForLanguageModeling):
    """A drop-in for `DataCollatorForLanguageModeling` whose masks are exact. It takes that class's arguments, and:

    Args:
        random_from: `"all"` ids may replace a token, or `"regular"` ones only.
        span_mask: select SpanBERT's spans of whole words.
        exact_count: select `max(1, round(p * eligible))` tokens per sequence, as the original BERT did.
        max_predictions: select at most this many tokens per sequence.
        static: give a sequence the same mask in every epoch.
        final_mlm_probability: move the mask rate linearly from `mlm_probability` to this value over training.
        eval_mlm_probability: the mask rate in `PCGMLMTrainer`'s evaluations, if it is not `mlm_probability`.
        padding_free: concatenate the batch into one sequence, with `position_ids` that keep the documents apart.
            An example that holds several documents lists their lengths as `seq_lengths`.

    Examples:
        >>> tokenizer = AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")
        >>> collator = PCGMLMCollator(tokenizer, whole_word_mask=True, seed=0)
        >>> collator([tokenizer("A short one."), tokenizer("And a somewhat longer one.")])["labels"].shape
        torch.Size([2, 8])
    """

    recorded = ("mlm", *_RECIPE, "seed", "random_from", "static", *_EXTRA_RATES, "padding_free")
    _: KW_ONLY
    random_from: str = "all"
    span_mask: bool = False
    exact_count: bool = False
    max_predictions: int | None = None
    static: bool = False
    final_mlm_probability: float | None = None
    eval_mlm_probability: float | None = None
    padding_free: bool = False

    def __post_init__(self) -> None:
        # The inherited method is not called: it would turn 80/10/10 into 100/0/0 for whole words.
        if self.random_from not in ("all", "regular"):
            raise UsageError(f"random_from must be 'all' or 'regular', got {self.random_from!r}")
        if self.padding_free and (self.pad_to_multiple_of or not self.mlm):
            raise UsageError("padding_free needs mlm=True, and no pad_to_multiple_of")
        self._set_up()
        if not self.mlm:
            options = ("whole_word_mask", "span_mask", "exact_count", "max_predictions", "static", *_EXTRA_RATES)
            if unused := [name for name in options if getattr(self, name)]:
                raise UsageError(f"{unused[0]} needs mlm=True")
            return
        self._recipe(self.mlm_probability)
        for name in _EXTRA_RATES:
            if getattr(self, name) is not None:
                check_share(name, getattr(self, name))
        if self.static and self.final_mlm_probability is not None:
            raise UsageError("static masks cannot follow a schedule; drop static or final_mlm_probability")
        self._check_vocabulary()

    def _check_vocabulary(self) -> None:
        vocabulary = self._vocabulary()
        if vocabulary.mask_id is None:
            raise UsageError("this tokenizer has no mask token; add one, or pass mlm=False for causal labels")
        if len(vocabulary.regular) == 0:
            raise UsageError("every token of this tokenizer is special, so nothing could be masked")
        specials = vocabulary.size - len(vocabulary.regular)
        if self.random_from == "all" and self.random_replace_prob and specials > _MANY_SPECIALS * vocabulary.size:
            warnings.warn(
                f"{specials} of this tokenizer's {vocabulary.size} tokens are special, and random replacement "
                'will show them; pass random_from="regular" to prevent that',
                stacklevel=4,
            )

    def set_progress(self, progress: float) -> None:
        """Say how far training is, from 0 to 1, for `final_mlm_probability`. `PCGMLMTrainer` needs no such call."""
        check_share("progress", progress)
        self._seeding.set_progress(progress)

    def _recipe(self, mask_rate: float) -> Recipe:
        return _checked_recipe(mask_rate, *[getattr(self, name) for name in _RECIPE[1:]])

    def _mask_rate(self) -> float:
        if self.eval_mlm_probability is not None and self._epoch() == EVAL_EPOCH:
            return self.eval_mlm_probability
        if self.final_mlm_probability is None or self._epoch() == EVAL_EPOCH:
            return self.mlm_probability
        progress = self._position.progress if self._position else self._seeding.progress
        if progress is None:
            raise UsageError(
                "final_mlm_probability needs to know how far training is: "
                "train with PCGMLMTrainer, or call collator.set_progress(step / last_step)"
            )
        return min(1.0, self.mlm_probability * (1 - progress) + self.final_mlm_probability * progress)

    def _collate(self, examples: Sequence[Any]) -> dict[str, np.ndarray]:
        vocabulary = self._vocabulary()
        examples = split_documents(examples) if self.padding_free else examples
        batch = pad_examples(examples, vocabulary, self.pad_to_multiple_of, self.whole_word_mask or self.span_mask)
        if self.mlm:
            masked, labels = self._mask(batch, vocabulary)
            columns = {**batch.columns, "input_ids": masked, "labels": labels}
            return flatten(columns, batch) if self.padding_free else columns
        ids = batch.columns["input_ids"]
        return {**batch.columns, "labels": np.where(batch.allowed & (ids != vocabulary.pad_id), ids, IGNORE)}

    def _mask(self, batch: Padded, vocabulary: Vocabulary) -> tuple[np.ndarray, np.ndarray]:
        ids, recipe = batch.columns["input_ids"], self._recipe(self._mask_rate())
        continues = NO_WORDS
        if batch.word_ids is not None:
            continues = (batch.word_ids >= 0) & (batch.word_ids == np.roll(batch.word_ids, 1, axis=1))
        elif recipe.needs_words:
            continues = vocabulary.continues_word(ids)
        pool = vocabulary.regular if self.random_from == "regular" else NO_POOL
        source = self._source(batch)
        return mask_rows(ids, batch.special, recipe, vocabulary.mask_id, vocabulary.size, source, continues, pool)

    def numpy_mask_tokens(
        self, inputs: np.ndarray | torch.Tensor, special_tokens_mask: Any = None, offset_mapping: object = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Mask a padded (B, T) array of ids; returns `(inputs, labels)`."""
        rows = [{"input_ids": row} for row in inputs]
        if special_tokens_mask is not None:
            rows = [{**row, "special_tokens_mask": flags} for row, flags in zip(rows, special_tokens_mask, strict=True)]
        vocabulary = self._vocabulary()
        return self._mask(pad_examples(rows, vocabulary, None), vocabulary)

    def torch_mask_tokens(
        self, inputs: torch.Tensor, special_tokens_mask: Any = None, offset_mapping: object = None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Mask a padded (B, T) tensor of ids; returns `(inputs, labels)`."""
        masked, labels = self.numpy_mask_tokens(inputs, special_tokens_mask)
        return torch.from_numpy(masked).to(inputs.device), torch.from_numpy(labels).to(inputs.device)


def mlm_batch(
    tok: PreTrainedTokenizerBase, texts: Sequence[str], max_len: int, p: float, rng: RandomSource
) -> dict[str, np.ndarray]:
    """Tokenize, pad and mask one batch of text.

    Args:
        tok: a transformers tokenizer with a pad token and a mask token.
        texts: the documents.
        max_len: longer sequences are truncated to this length, and keep their closing special token.
        p: the mask rate.
        rng: any object with `uniform()` and `below(n)`, such as a `PCG32`.

    Returns:
        The int64 arrays `input_ids`, `token_type_ids`, `attention_mask` and `labels`.

    Examples:
        >>> tokenizer = AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")
        >>> mlm_batch(tokenizer, ["A short one.", "Hello"], max_len=16, p=0.15, rng=PCG32(0))["labels"].shape
        (2, 6)
    """
    for role in ("pad", "mask"):
        if getattr(tok, f"{role}_token_id") is None:
            raise UsageError(f"mlm_batch needs a tokenizer with a {role} token")
    if max_len < 2:
        raise UsageError(f"max_len must be at least 2, to hold the special tokens; got {max_len}")
    if isinstance(texts, str) or len(texts) == 0:
        raise UsageError("texts must be a non-empty list of strings")
    encoded = tok(list(texts), truncation=True, max_length=max_len, return_token_type_ids=True)
    pairs = zip(encoded["input_ids"], encoded["token_type_ids"], strict=True)
    vocabulary = Vocabulary(tok)
    rows = [{"input_ids": ids, "token_type_ids": types, "attention_mask": [1] * len(ids)} for ids, types in pairs]
    batch = pad_examples(rows, vocabulary, None)
    masked, labels = mlm_mask(batch.columns["input_ids"], batch.special, vocabulary.mask_id, vocabulary.size, p, rng)
    return {**batch.columns, "input_ids": masked, "labels": labels}
