"""`Predictor`: from a text to a model's answer."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, overload

import numpy as np

from .answers import Answer, empty_answer, entity_answers, text_answers
from .arrays import offsets_of
from .chunks import Sequences, sequence_outputs, token_outputs
from .decoding import TagDecoder, spread_over_parts
from .encoding import TRUNCATED, EncodedTexts, EncodedWords, Input, encode_texts, encode_words, groups_of
from .errors import TextError, UsageError
from .files import Source
from .loading import Model, open_model
from .settings import EMBEDDING, MULTI_LABEL, REGRESSION, SINGLE_LABEL, TAGGING, Settings, check_length

Text = str | Mapping[str, Any]  # a text, or a dict with its `text` and its `text_pair`
MOSTLY_UNKNOWN = "mostly tokens that the model does not know"
_SURROGATE = re.compile("[\ud800-\udfff]")


class Predictor:
    """A trained classifier, tagger or sentence embedder, loaded once. It may be called from several threads.

    Args:
        model: a model's folder, its ONNX export, or its name on the Hub.
        batch_size: how many sequences the model gets at once. The answers do not depend on it.
        max_seq_length: a longer text is read in chunks. By default it follows the model.
        truncate: have a classifier read only the start of such a text.
        backend: "kernels", "onnx" or "torch". By default it follows the model's files and the machine.
        threads: how many threads one call uses, unless the backend is torch. By default, `OMP_NUM_THREADS` or one for
            each core.
        precision: "bfloat16" lets the kernels multiply in that precision, on a processor that has it. That is faster,
            and changes a few answers that were close calls. The default is "float32".
        prompt_name: which of an embedder's prompts goes before each text, such as "query". By default the model's own.

    Raises:
        UsageError: if the model cannot be opened, or is none of these kinds.

    Examples:
        >>> tagger = Predictor("small")
        >>> tagger.predict("Ada Lovelace was born in London.")["entities"][0]
        {'label': 'PER', 'text': 'Ada Lovelace', 'start': 0, 'end': 12, 'score': 0.99}
    """

    def __init__(
        self,
        model: Source | Model,
        *,
        batch_size: int = 32,
        max_seq_length: int | None = None,
        truncate: bool = False,
        backend: str | None = None,
        threads: int | None = None,
        precision: str | None = None,
        prompt_name: str | None = None,
    ) -> None:
        limits = {"batch_size": (batch_size, 1), "max_seq_length": (max_seq_length, 4), "threads": (threads, 1)}
        for name, (value, lowest) in limits.items():
            if value is not None and value < lowest:
                raise UsageError(f"{name} must be at least {lowest}, got {value}")
        self.model = model if isinstance(model, Model) else open_model(model, backend, threads, precision)
        if embedder := self.model.embedder:
            settings = Settings(EMBEDDING, [], embedder.max_length, {}, None, None, False)
            self.prompt, truncate = embedder.prompt(prompt_name), True  # as sentence-transformers does
        elif prompt_name is not None:
            raise UsageError("prompt_name is for a sentence embedder")
        else:
            settings = Settings.of(self.model.config)
        self.settings = settings
        self.batch_size, self.truncate, self.max_seq_length = (
            batch_size,
            truncate,
            max_seq_length or settings.max_length,
        )
        check_length(self.model.config, self.max_seq_length)
        self.splitter = settings.splitter or self.model.tokenizer.default_splitter
        self.decoder = TagDecoder(settings.labels, settings.tag_scheme) if settings.task == TAGGING else None

    @overload
    def predict(self, texts: Text, *, all_scores: bool = False) -> dict[str, Any]: ...  # type: ignore[overload-overlap]

    @overload
    def predict(self, texts: Iterable[Text], *, all_scores: bool = False) -> list[dict[str, Any]]: ...

    def predict(self, texts: Text | Iterable[Text], *, all_scores: bool = False) -> Any:
        """Return the answer for a text, or a list of the answers for a list of texts.

        Args:
            texts: a string is always a text, never a file's name. A pair is `{"text": ..., "text_pair": ...}`.
            all_scores: add `scores`, with every label's score, to a classifier's answer.

        Returns:
            The `text`, and then by the model's task its `label` and `score`, `labels`, `score`, `entities` or `vector`.
        """
        is_one = isinstance(texts, str | bytes | Mapping) or not isinstance(texts, Iterable)
        inputs = [self._input(index, each) for index, each in enumerate([texts] if is_one else texts)]
        found = [
            {"text": each.text, **({} if each.pair is None else {"text_pair": each.pair}), **answer}
            for each, answer in zip(inputs, self.answers(inputs, all_scores), strict=True)
        ]
        return found[0] if is_one else found

    def _input(self, index: int, given: object) -> Input:
        text, pair = (given.get("text"), given.get("text_pair")) if isinstance(given, Mapping) else (given, None)
        for each in (text,) if pair is None else (text, pair):
            if not isinstance(each, str):
                hint = "; read the file yourself, or run `pcgmlm predict`" if isinstance(each, os.PathLike) else ""
                raise TextError(index, f"expected a string, got a {type(each).__name__}{hint}")
            if not each.isascii() and _SURROGATE.search(each):
                raise TextError(index, "it holds half of a character, which is not valid Unicode")
        if pair is None and "pair" in self.settings.columns:
            raise TextError(index, 'this model takes pairs; give {"text": ..., "text_pair": ...}')
        if pair is not None and self.settings.task == TAGGING:
            raise TextError(index, "a tagger takes one text, and no text_pair")
        return Input(str(text), pair)

    # The steps of `predict`. Evaluation and distillation call them too, to get the logits.

    def answers(
        self, inputs: Sequence[Input], all_scores: bool = False, counts: Counter[str] | None = None
    ) -> list[Answer]:
        """Return each input's answer. `counts` gets the number of texts that were truncated or mostly unknown."""
        task, names, answers = self.settings.task, self.settings.labels, list[Answer]()
        if all_scores and task not in (SINGLE_LABEL, MULTI_LABEL):
            raise UsageError(f"all_scores is for a model that gives labels to whole texts, and this one does {task}")
        for group, encoded in self.encode(inputs, counts):
            if isinstance(encoded, EncodedWords) and self.decoder:
                has_token = encoded.first_tokens >= 0
                offsets, texts = offsets_of(has_token)[encoded.word_offsets], [each.text for each in group]
                logits = self.word_logits(encoded)
                answers += entity_answers(logits, encoded.spans[has_token], offsets, texts, self.decoder)
                continue
            if task == EMBEDDING:
                answers += [Answer(vector=vector) for vector in self.logits(encoded).tolist()]
                continue
            for each, answer in zip(group, text_answers(self.logits(encoded), task, names, all_scores), strict=True):
                is_empty = all(not text or text.isspace() for text in (each.text, each.pair))
                answers.append(empty_answer(task, all_scores) if is_empty else answer)
        return answers

    def encode(
        self, inputs: Sequence[Input], counts: Counter[str] | None = None
    ) -> Iterator[tuple[Sequence[Input], EncodedTexts | EncodedWords]]:
        """Yield the inputs in groups of a bounded size, each with its tokens."""
        for group in groups_of(inputs):
            try:
                encoded = self._encode_group(inputs[group])
            except TextError as error:
                raise TextError(group.start + error.index, error.reason) from None
            if counts is not None:
                counts[TRUNCATED] += encoded.truncated if isinstance(encoded, EncodedTexts) else 0
                counts[MOSTLY_UNKNOWN] += self._mostly_unknown(encoded)
            yield inputs[group], encoded

    def _encode_group(self, inputs: Sequence[Input]) -> EncodedTexts | EncodedWords:
        tokenizer, length = self.model.tokenizer, self.max_seq_length
        if self.settings.task == TAGGING:
            return encode_words(inputs, tokenizer, self.splitter, length, self.settings.encodes_words_alone)
        if embedder := self.model.embedder:
            if paired := [index for index, each in enumerate(inputs) if each.pair is not None]:
                raise TextError(paired[0], "an embedder takes one text, and no text_pair")
            texts = (self.prompt + each.text for each in inputs)
            inputs = [Input(text.lower() if embedder.lowers_case else text) for text in texts]
        return encode_texts(inputs, tokenizer, length, self.truncate)

    def _mostly_unknown(self, sequences: Sequences) -> int:
        places = np.flatnonzero(sequences.ids == self.model.tokenizer.unknown_id)
        unknown = np.diff(np.searchsorted(places, sequences.offsets))
        return int((2 * unknown > np.maximum(0, sequences.lengths - 2)).sum())

    def logits(self, sequences: Sequences) -> np.ndarray:
        """Return the logits of each sequence, a tagger's for each token, or an embedder's vectors."""
        backend, task = self.model.backend, self.settings.task
        if embedder := self.model.embedder:
            backend = partial(embedder.vectors, backend)
        if task == TAGGING:
            return token_outputs(backend, sequences, np.arange(len(sequences.ids)), self.batch_size)
        return sequence_outputs(backend, sequences, len(self.settings.labels), task == REGRESSION, self.batch_size)

    def word_logits(self, words: EncodedWords) -> np.ndarray:
        """Return a tagger's logits for each word that has a token. Words that share a token share its entity."""
        tokens = words.first_tokens[words.first_tokens >= 0]
        is_new = np.ones(len(tokens) + 1, bool)
        is_new[1:-1] = tokens[1:] != tokens[:-1]
        logits = token_outputs(self.model.backend, words, tokens[is_new[:-1]], self.batch_size)
        if len(logits) == len(tokens):
            return logits
        return spread_over_parts(logits, np.diff(np.flatnonzero(is_new)), self.settings.labels)
