"""`pcgmlm fill` and `pcgmlm score`: a masked LM's guesses for masks, and its pseudo-log-likelihood of texts."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, TypedDict

import numpy as np
import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from pcgmlm_runtime.files import Source

from ..calls import Data, ModelLike, as_data, open_models, restoring_process_state
from ..data.tokenizing.encoder import TextEncoder
from ..data.tokenizing.vocabulary import Vocabulary
from ..errors import UsageError
from ..model.checkpoint import Checkpoint
from ..options.base import ReadOptions
from ..pretraining.inference import TokenGuess, guess_tokens, load_language_model, padded_logits
from ..readers.columns import cell, column_names, find_column
from ..readers.documents import ReadCounts, as_text, check_not_empty, read_documents, sampled
from ..readers.lines import plain_name
from ..readers.sources import file_parts
from ..training.evaluation import eval_mode
from ..training.objectives import token_scores
from ..utils.paths import Paths


def _check(tokenizer: PreTrainedTokenizerBase) -> None:
    if tokenizer.mask_token_id is None:
        raise UsageError("this tokenizer has no mask token, so its model is not a masked LM")


def fill_mask(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, text: str, top_k: int = 5
) -> list[list[TokenGuess]]:
    """Predict the masked tokens of a text.

    Args:
        model: any masked LM. It runs without dropout, and is left in the mode that it had.
        tokenizer: the model's tokenizer.
        text: a text with one or more masks. `[MASK]` stands for the mask token of any tokenizer.
        top_k: how many candidates to return for each mask.

    Returns:
        For each mask in order, its candidates with the likeliest first: dicts of `token`, `id` and `probability`.

    Raises:
        UsageError: if the text has no mask.

    Examples:
        >>> (candidates,) = fill_mask(model, tokenizer, "The capital of France is [MASK].")
        >>> likeliest = candidates[0]["token"]
    """
    if top_k < 1:
        raise UsageError(f"top_k must be at least 1, got {top_k}")
    ids = np.array(tokenizer(text.replace("[MASK]", tokenizer.mask_token or ""), verbose=False)["input_ids"])
    _check(tokenizer)
    if tokenizer.mask_token_id not in ids:
        raise UsageError(f"the text has no mask to fill; write {tokenizer.mask_token} for one")
    return guess_tokens(model, tokenizer, ids, ids == tokenizer.mask_token_id, top_k)


def fill_with_saved_model(model: Source, text: str, top_k: int) -> list[list[TokenGuess]]:
    """Run `pcgmlm fill`."""
    checkpoint = Checkpoint.open(model)
    return fill_mask(load_language_model(checkpoint), checkpoint.tokenizer, text, top_k)


def pseudo_log_likelihood(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    texts: Sequence[str],
    within_word: bool = False,
    *,
    batch_size: int = 32,
) -> list[float]:
    """Score texts by masking each of their tokens in turn (Salazar et al., 2020).

    Args:
        model: any masked LM. It runs without dropout, and is left in the mode that it had.
        tokenizer: the model's tokenizer.
        texts: a list of strings. A long one is read in chunks.
        within_word: also mask the later tokens of the same word (Kauf and Ivanova, 2023).
        batch_size: how many masked copies run at once. A text has one copy for each token.

    Returns:
        For each text, the sum over its tokens of log P(token | the rest), in nats. Higher is likelier.

    Examples:
        >>> good, bad = pseudo_log_likelihood(model, tokenizer, ["The dogs bark.", "The dogs barks."])
        >>> prefers_the_grammatical_one = good > bad
    """
    if isinstance(texts, str):
        raise UsageError("texts must be a list of strings; for one text, pass [text]")
    if batch_size < 1:
        raise UsageError(f"batch_size must be at least 1, got {batch_size}")
    encoder = TextEncoder(tokenizer)
    sequences = [encoder.prefix + ids + encoder.suffix for ids in encoder.encode(list(texts))]
    _check(tokenizer)
    continues = Vocabulary(tokenizer).continues_word if within_word else lambda ids: np.zeros(ids.shape, bool)

    def masked_copies() -> Iterator[tuple[int, int, np.ndarray, np.ndarray]]:
        for index in sorted(range(len(sequences)), key=lambda index: len(sequences[index])):
            ids, last = np.array(sequences[index], np.int64), len(sequences[index]) - len(encoder.suffix)
            joined = continues(ids[None])[0]
            for at in range(len(encoder.prefix), last):
                end = next((t for t in range(at + 1, last) if not joined[t]), last)
                masked = ids.copy()
                masked[at:end] = tokenizer.mask_token_id
                yield index, ids[at], masked, np.arange(len(ids)) == at

    totals, pending = np.zeros(len(sequences)), masked_copies()
    with eval_mode(model):
        while batch := list(islice(pending, batch_size)):
            indices, labels, inputs, positions = zip(*batch, strict=True)
            logits = padded_logits(model, inputs, positions, tokenizer.pad_token_id)
            losses, _ = token_scores(logits, torch.tensor(labels, device=logits.device))
            np.subtract.at(totals, list(indices), losses.numpy())
    return totals.tolist()


_GROUPS = ("group", "linguisticsterm", "uid")  # the first of these columns that a file has groups its pairs
_SIDES = ("sentence_good", "sentence_bad")
_TIE = 1e-4  # nats: the same tokens in another batch may differ by rounding


class GroupAccuracy(TypedDict):
    pairs: int
    accuracy: float


class PairScores(GroupAccuracy):
    groups: dict[str, GroupAccuracy]
    skipped: dict[str, int]


def score_texts(
    model: ModelLike, texts: Sequence[Source], within_word: bool, batch_size: int, **reading: Any
) -> tuple[list[dict[str, object]], dict[str, dict[str, int]]]:
    """A string is a text, and a `Path` a file of them. Returns each text with its score, and what each file skipped."""
    read, skipped = ReadOptions(**reading), {}
    found: list[Any] = []
    for text in texts:
        if isinstance(text, str):
            found.append(text)
            continue
        parts, counts = file_parts(text, read), ReadCounts()
        found += read_documents(parts, read.text_column, counts)
        if +counts.skipped:
            skipped[str(text)] = dict(counts.skipped)
    source = Checkpoint.open(model)
    scores = pseudo_log_likelihood(
        load_language_model(source), source.tokenizer, found, within_word, batch_size=batch_size
    )
    return [{"text": text, "score": score} for text, score in zip(found, scores, strict=True)], skipped


@restoring_process_state()
def score_pairs(
    model: ModelLike, files: Paths | Data, within_word: bool = False, *, batch_size: int = 32, **reading: Any
) -> PairScores:
    """Measure how often a masked LM prefers the acceptable sentence of a minimal pair, as `pcgmlm score --pairs` does.

    Args:
        model: a folder, a name on the Hub, a model object or an earlier result.
        files: tables with the columns `sentence_good` and `sentence_bad`, and optionally `group`.
        within_word: see `pseudo_log_likelihood`.
        batch_size: how many masked copies run at once.
        **reading: the flags that say how to read the files, such as `delimiter`.

    Returns:
        The number of `pairs` and their `accuracy`, the same for each of the `groups`, and what was `skipped`.

    Examples:
        >>> accuracy = score_pairs("ckpt", "blimp.jsonl")["accuracy"]
    """
    (source,) = open_models([model], reading)
    parts, counts = file_parts(as_data(files), ReadOptions(**reading)), ReadCounts()
    sentences, groups, wins = list[str](), [], defaultdict(list)
    for part in parts:
        sample, records = sampled(part, counts)
        sides = [find_column(sample, name, part, "a renamed column") for name in _SIDES if sample]
        group = next((name for name in _GROUPS if name in map(plain_name, column_names(sample))), "")
        for record in records:
            texts = [as_text(cell(record.values, side) or "", record) for side in sides]
            if any(texts) and not all(texts):
                raise UsageError(f"{record.where}: one sentence of the pair is missing")
            sentences += filter(None, texts)
            groups += [str(cell(record.values, group) or "")] if any(texts) else []
            counts.skipped["empty"] += not any(texts)
    counts.documents = len(groups)
    check_not_empty(parts, counts)
    scores = pseudo_log_likelihood(
        load_language_model(source), source.tokenizer, sentences, within_word, batch_size=batch_size
    )
    for name, good, bad in zip(groups, scores[::2], scores[1::2], strict=True):
        wins[name].append(good > bad + _TIE)
    by_group = {name: GroupAccuracy(pairs=len(w), accuracy=sum(w) / len(w)) for name, w in sorted(wins.items()) if name}
    accuracy = sum(map(sum, wins.values())) / len(groups)
    return {"pairs": len(groups), "accuracy": accuracy, "groups": by_group, "skipped": dict(+counts.skipped)}
