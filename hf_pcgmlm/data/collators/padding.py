"""Examples to arrays, padded or concatenated, without the slow `tokenizer.pad`."""

from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain, repeat
from operator import itemgetter, methodcaller
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from transformers import PreTrainedTokenizerBase

from ...errors import UsageError
from ...masking.functions import as_integers
from ...masking.recipe import IGNORE
from ...utils.jit import compiled
from ..tokenizing.vocabulary import Vocabulary, check_ids

HELPER_COLUMNS = ("special_tokens_mask", "word_ids", "offset_mapping", "mask_key")
_FLAG_COLUMNS = ("attention_mask", "token_type_ids", "special_tokens_mask")


def _to_array(value: Any) -> np.ndarray:
    return value.detach().cpu().numpy() if hasattr(value, "detach") else np.asarray(value)


def _join(name: str, rows: Sequence[Any]) -> np.ndarray:
    """Concatenate one column into a new array. Lists of ints, the usual case, skip NumPy's slow conversion."""
    if set(map(type, rows)) == {list}:
        try:
            if name in _FLAG_COLUMNS:
                size, first = sum(map(len, rows)), rows[0][0]
                if sum(map(list.count, rows, repeat(first))) == size:
                    return np.full(size, first, np.int64)
                return np.frombuffer(b"".join(map(bytearray, rows)), np.uint8).astype(np.int64)
            flat = array("L")  # of the type codes, an unsigned long is filled the fastest
            for row in rows:
                flat.fromlist(row)
            return np.frombuffer(flat, np.int64) if flat.itemsize == 8 else np.array(flat, np.int64)
        except (TypeError, ValueError, OverflowError, IndexError):
            pass
    arrays = [_to_array(row) for row in rows]
    return np.concatenate([values for values in arrays if len(values)] or [np.empty(0, np.int64)])


def _lengths(values: Sequence[Any]) -> list[int] | None:
    """The length of each value, or None unless all are sequences other than strings."""
    try:
        return None if isinstance(values[0], (str, bytes, dict)) else list(map(len, values))
    except TypeError:
        return None


class Padding:
    """Where sequences of these lengths lie in a padded (B, T) array."""

    def __init__(self, lengths: list[int], multiple: int | None = None, left: bool = False) -> None:
        width = max(lengths)
        width += -width % (multiple or 1)
        self.lengths, self.left = lengths, left
        self.shape = (len(lengths), width)
        self.is_full = min(lengths) == width

    @cached_property
    def inside(self) -> np.ndarray:
        places = np.arange(self.shape[1], dtype=np.int32)
        return (places[::-1] if self.left else places) < np.array(self.lengths, np.int32)[:, None]

    def pad(self, values: np.ndarray, fill: int) -> np.ndarray:
        """Pad concatenated sequences. The result may share their memory."""
        shape = self.shape + values.shape[1:]
        values = values.astype(np.int64, copy=False) if values.dtype.kind in "iu" else values
        if self.is_full:
            return values.reshape(shape)
        padded = np.full(shape, fill, values.dtype)
        padded[self.inside] = values
        return padded

    def place(self, wide: np.ndarray, fill: int) -> np.ndarray:
        """Pad sequences that are left-aligned in the array `wide`."""
        if self.is_full:
            return wide[:, : self.shape[1]].copy()
        return self.pad(np.concatenate([row[:size] for row, size in zip(wide, self.lengths, strict=True)]), fill)


@dataclass
class Padded:
    """A batch before masking."""

    columns: dict[str, np.ndarray]  # what the model will get
    real: np.ndarray  # (B, T): not padding
    allowed: np.ndarray  # (B, T): neither padding nor ruled out by the user's labels
    special: np.ndarray  # (B, T): never selected for masking
    word_ids: np.ndarray | None
    mask_keys: list[int | None]  # empty if no example has one


def _by_column(examples: Sequence[Any]) -> dict[str, Sequence[Any]]:
    if len(examples) == 0:
        raise UsageError("the collator got no examples")
    if not isinstance(examples[0], (dict, Mapping)):
        return {"input_ids": examples}
    columns: dict[str, Sequence[Any]] = {}
    for name in dict.fromkeys(chain.from_iterable(examples)):
        try:
            getter = methodcaller("get", name) if name == "mask_key" else itemgetter(name)  # a mask_key is optional
            columns[name] = list(map(getter, examples))
        except (KeyError, TypeError):
            raise UsageError(f"only some examples of this batch have the column {name!r}") from None
    if "input_ids" not in columns:
        raise UsageError(f"examples need an input_ids column and have {sorted(columns)}; tokenize the text first")
    return columns


def _mask_key(key: int | ArrayLike | None) -> int | None:
    if key is None or type(key) is int:
        return key
    value = _to_array(key)
    if value.dtype.kind not in "iu" or value.size != 1:
        raise UsageError(f"mask_key must be one integer per example, got {key!r}")
    return int(value.item())


@compiled
def _classify(ids: np.ndarray, mask: np.ndarray, is_special: np.ndarray) -> tuple[np.ndarray, np.ndarray, bool]:
    """Which positions are real, which are special, and whether every id lies in the vocabulary."""
    real, special = np.empty(ids.shape, np.bool_), np.empty(ids.shape, np.bool_)
    for row in range(len(ids)):
        for t in range(ids.shape[1]):
            token = np.uint64(ids[row, t])
            if token >= len(is_special):
                return real, special, False
            real[row, t] = mask[row, t] != 0
            special[row, t] = is_special[token] | (mask[row, t] == 0)
    return real, special, True


def _word_numbers(row: ArrayLike) -> ArrayLike:
    if isinstance(row, list | tuple):
        return [-1 if word is None else word for word in row]
    return np.nan_to_num(_to_array(row).astype(float), nan=-1).astype(np.int64)  # `datasets` turns None into NaN


def _other_column(name: str, values: Sequence[Any], padding: Padding) -> np.ndarray:
    """Batch a column that is only passed on: padded with 0 if it has one value per token, otherwise stacked."""
    try:
        if _lengths(values) == padding.lengths:
            column = padding.pad(_join(name, values), 0)
        else:
            column = np.stack([_to_array(value) for value in values])
    except ValueError as error:
        raise UsageError(f"the column {name!r} cannot be batched: its values differ in shape") from error
    if column.dtype.kind not in "biuf":
        raise UsageError(f"the column {name!r} does not hold numbers; remove it from the dataset")
    from_python = column.dtype == np.float64 and not hasattr(values[0], "dtype")
    return column.astype(np.float32) if from_python else column


def _padded_column(given: Mapping[str, Any], lengths: list[int], padding: Padding, name: str, fill: int) -> np.ndarray:
    """Pad a column that has a value for each token."""
    values = given[name]
    if name != "input_ids" and _lengths(values) != lengths:
        hint = " (is it a class label? remove that column)" if name == "labels" else ""
        raise UsageError(f"the column {name!r} must have one value for each of the example's input_ids{hint}")
    flat = _join(name, [_word_numbers(value) for value in values] if name == "word_ids" else values)
    if flat.ndim != 1:
        raise UsageError(f"each example's {name} must be flat; give one sequence per example, not a batch")
    if flat.dtype != np.int64:
        flat = flat.astype(np.int64) if name in _FLAG_COLUMNS else as_integers(name, flat)
    return padding.pad(flat, fill)


def _check_labels(labels: np.ndarray, ids: np.ndarray, real: np.ndarray) -> None:
    if (odd := real & (labels != IGNORE) & (labels != ids)).any():
        raise UsageError(
            f"the labels column holds {labels[odd][0]} where input_ids holds {ids[odd][0]}. A label may only "
            "repeat its input id or be -100: is the data already masked, or are these class labels?"
        )


def pad_examples(examples: Sequence[Any], vocabulary: Vocabulary, multiple: int | None, words: bool = False) -> Padded:
    """Pad dicts, lists, arrays or tensors into new arrays, and settle which positions are special."""
    given = _by_column(examples)
    if (lengths := _lengths(given["input_ids"])) is None:
        raise UsageError("each example's input_ids must be a sequence of token ids; tokenize the text first")
    padding = Padding(lengths, multiple, vocabulary.tokenizer.padding_side == "left")
    if vocabulary.pad_id is None and not padding.is_full:
        raise UsageError("these examples need padding, and the tokenizer has no pad token; set tokenizer.pad_token")

    per_token = partial(_padded_column, given, lengths, padding)
    ids = per_token("input_ids", vocabulary.pad_id or 0)
    columns = {"input_ids": ids}
    if "token_type_ids" in given:
        columns["token_type_ids"] = per_token("token_type_ids", vocabulary.pad_type_id)
    if "attention_mask" in given:
        columns["attention_mask"] = per_token("attention_mask", 0)
    else:
        is_real = ids != vocabulary.pad_id if vocabulary.pad_is_only_padding else padding.inside
        columns["attention_mask"] = is_real.astype(np.int64)
    real, special, known = _classify(ids, columns["attention_mask"], vocabulary.is_special)
    if not known:
        check_ids(ids, vocabulary.size)

    allowed = real
    if "special_tokens_mask" in given:
        special |= per_token("special_tokens_mask", 1) != 0
    if "labels" in given:
        labels = per_token("labels", IGNORE)
        _check_labels(labels, ids, real)
        allowed = real & (labels != IGNORE)
        special |= ~allowed
    others = [name for name in given if name not in (*columns, *HELPER_COLUMNS, "labels")]
    columns |= {name: _other_column(name, given[name], padding) for name in others}
    word_ids = per_token("word_ids", -1) if words and "word_ids" in given else None
    return Padded(columns, real, allowed, special, word_ids, list(map(_mask_key, given.get("mask_key", ()))))


LENGTHS = "seq_lengths"  # the column that lists the lengths of the documents in a packed sequence


def split_documents(examples: Sequence[Any]) -> Sequence[Any]:
    """Split packed examples into one example per document. Each keeps the packed example's `mask_key`."""
    documents = []
    for example in examples:
        if not isinstance(example, Mapping) or LENGTHS not in example:
            documents.append(example)
            continue
        ends, size = np.cumsum([0, *map(int, example[LENGTHS])]).tolist(), len(example["input_ids"])
        if ends[-1] != size:
            raise UsageError(f"an example's {LENGTHS} add up to {ends[-1]}, but it has {size} input_ids")
        columns = {name: values for name, values in example.items() if name != LENGTHS}
        documents += [
            {name: values if name == "mask_key" else values[start:end] for name, values in columns.items()}
            for start, end in zip(ends, ends[1:], strict=False)
        ]
    return documents


def flatten(columns: dict[str, np.ndarray], batch: Padded) -> dict[str, np.ndarray]:
    """(1, N) columns, with `position_ids` that start again at each document, and no attention mask."""
    columns = {"position_ids": batch.real.cumsum(1) - 1, **columns}
    del columns["attention_mask"]
    return {name: x[batch.real][None] if x.shape[:2] == batch.real.shape else x for name, x in columns.items()}


def padded_inputs(tokenizer: PreTrainedTokenizerBase, sequences: Sequence[Mapping]) -> dict[str, torch.Tensor]:
    """Return what `tokenizer.pad` does with padding on the right, without its loops in Python."""
    padding = Padding([len(each["input_ids"]) for each in sequences])
    fillers = {"input_ids": tokenizer.pad_token_id or 0, "token_type_ids": tokenizer.pad_token_type_id}
    batch = {"attention_mask": padding.inside.astype(np.int64)}
    for name in fillers.keys() & sequences[0].keys():
        batch[name] = padding.pad(np.fromiter(chain(*(each[name] for each in sequences)), np.int64), fillers[name])
    return {name: torch.from_numpy(values) for name, values in batch.items()}
