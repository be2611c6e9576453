"""Examples of any shape to padded arrays, without `tokenizer.pad`, which is most of the stock collator's time."""

import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..masking.functions import as_integers
from ..masking.recipe import IGNORE
from .vocabulary import Vocabulary, check_ids

HELPER_COLUMNS = ("special_tokens_mask", "word_ids", "offset_mapping", "mask_key")
_FLAG_COLUMNS = ("attention_mask", "token_type_ids", "special_tokens_mask")


def _to_array(value: Any) -> np.ndarray:
    return value.detach().cpu().numpy() if hasattr(value, "detach") else np.asarray(value)


def _join(name: str, rows: Sequence[Any]) -> np.ndarray:
    """One column's rows end to end. Lists of ints, the usual case, skip NumPy's slow conversion."""
    if all(type(row) is list for row in rows):
        try:
            if name in _FLAG_COLUMNS:
                return np.frombuffer(b"".join(map(bytearray, rows)), np.uint8)
            return np.frombuffer(b"".join([struct.Struct(f"{len(row)}q").pack(*row) for row in rows]), np.int64)
        except (TypeError, ValueError, struct.error):
            pass
    arrays = [_to_array(row) for row in rows]
    return np.concatenate([array for array in arrays if len(array)] or [np.empty(0, np.int64)])


def _length(value: Any) -> int | None:
    try:
        return None if isinstance(value, str | bytes | Mapping) else len(value)
    except TypeError:
        return None


class Frame:
    """Where each ragged row lies in a padded (B, T) array."""

    def __init__(self, lengths: Sequence[int], multiple: int | None = None, left: bool = False) -> None:
        self.lengths = list(lengths)
        width = max(self.lengths)
        width += -width % (multiple or 1)
        self.is_full = min(self.lengths) == width
        if self.is_full:
            self.inside = np.ones((len(self.lengths), width), bool)
        else:
            places = np.arange(width, dtype=np.int32)
            self.inside = (places[::-1] if left else places) < np.array(self.lengths, np.int32)[:, None]

    def pad(self, values: np.ndarray, fill: int) -> np.ndarray:
        shape = self.inside.shape + values.shape[1:]
        dtype = np.int64 if values.dtype.kind in "iu" else values.dtype
        if self.is_full:
            return values.astype(dtype).reshape(shape)
        padded = np.full(shape, fill, dtype)
        padded[self.inside] = values
        return padded


@dataclass
class Padded:
    """A batch before masking."""

    columns: dict[str, np.ndarray]  # what the model will get
    real: np.ndarray  # (B, T): not padding
    allowed: np.ndarray  # (B, T): neither padding nor ruled out by the user's labels
    special: np.ndarray  # (B, T): never picked
    word_ids: np.ndarray | None
    mask_keys: list[int | None]


def _as_dicts(examples: Sequence[Any]) -> list[Mapping[str, Any]]:
    if len(examples) == 0:
        raise ValueError("the collator got no examples")
    rows = [row if isinstance(row, Mapping) else {"input_ids": row} for row in examples]
    names = set(rows[0]) - {"mask_key"}
    if "input_ids" not in names:
        raise ValueError(f"examples need an input_ids column and have {sorted(names)}; tokenize the text first")
    for row in rows:
        if odd := names ^ (set(row) - {"mask_key"}):
            raise ValueError(f"only some examples of this batch have the column {min(odd)!r}")
    return rows


def _mask_key(row: Mapping[str, Any]) -> int | None:
    key = row.get("mask_key")
    if key is None or type(key) is int:
        return key
    array = _to_array(key)
    if array.dtype.kind not in "iu" or array.size != 1:
        raise ValueError(f"mask_key must be one integer an example, got {key!r}")
    return int(array.item())


def _word_numbers(row: Any) -> Any:
    if isinstance(row, list | tuple):
        return [-1 if word is None else word for word in row]
    return np.nan_to_num(_to_array(row).astype(float), nan=-1).astype(np.int64)  # `datasets` turns None into NaN


def _other_column(name: str, values: list[Any], frame: Frame) -> np.ndarray:
    """A column that we only pass on: padded with 0 if it has a value a token, otherwise stacked."""
    try:
        if [_length(value) for value in values] == frame.lengths:
            column = frame.pad(_join(name, values), 0)
        else:
            column = np.stack([_to_array(value) for value in values])
    except ValueError as error:
        raise ValueError(f"the column {name!r} cannot be batched: its rows differ in shape") from error
    if column.dtype.kind not in "biuf":
        raise ValueError(f"the column {name!r} does not hold numbers; remove it from the dataset")
    from_python = column.dtype == np.float64 and not hasattr(values[0], "dtype")
    return column.astype(np.float32) if from_python else column


def pad_examples(examples: Sequence[Any], vocabulary: Vocabulary, multiple: int | None, words: bool = False) -> Padded:
    """Pad dicts, lists, arrays or tensors into new arrays, and settle which positions are special."""
    rows, tokenizer = _as_dicts(examples), vocabulary.tokenizer
    lengths = [_length(row["input_ids"]) for row in rows]
    if None in lengths:
        raise ValueError("each example's input_ids must be a sequence of token ids; tokenize the text first")
    frame = Frame([length or 0 for length in lengths], multiple, tokenizer.padding_side == "left")
    if vocabulary.pad_id is None and not frame.is_full:
        raise ValueError("these rows need padding, and the tokenizer has no pad token; set tokenizer.pad_token")

    def per_token(name: str, fill: int) -> np.ndarray:
        values = [row[name] for row in rows]
        if [_length(value) for value in values] != lengths:
            hint = " (is it a class label? remove that column)" if name == "labels" else ""
            raise ValueError(f"the column {name!r} must have one value for each of the row's input_ids{hint}")
        flat = _join(name, [_word_numbers(value) for value in values] if name == "word_ids" else values)
        if flat.ndim != 1:
            raise ValueError(f"each example's {name} must be flat; give one row an example, not a batch")
        if name in _FLAG_COLUMNS:
            return frame.pad(flat if flat.dtype.kind in "iu" else flat.astype(np.int64), fill)
        return frame.pad(as_integers(name, flat), fill)

    names = rows[0].keys()
    ids = per_token("input_ids", vocabulary.pad_id or 0)
    check_ids(ids, vocabulary.size)
    columns = {"input_ids": ids}
    if "token_type_ids" in names:
        columns["token_type_ids"] = per_token("token_type_ids", tokenizer.pad_token_type_id)
    if "attention_mask" in names:
        columns["attention_mask"] = per_token("attention_mask", 0)
        real = columns["attention_mask"] != 0
    else:
        real = frame.inside & (ids != vocabulary.pad_id) if vocabulary.pad_is_only_padding else frame.inside
        columns["attention_mask"] = real.astype(np.int64)

    allowed, special = real, vocabulary.is_special.take(ids)
    if "special_tokens_mask" in names:
        special |= per_token("special_tokens_mask", 1) != 0
    if "labels" in names:
        labels = per_token("labels", IGNORE)
        if (odd := real & (labels != IGNORE) & (labels != ids)).any():
            raise ValueError(
                f"the labels column holds {labels[odd][0]} where input_ids holds {ids[odd][0]}. A label may only "
                "repeat its input id or be -100: is the data already masked, or are these class labels?"
            )
        allowed = real & (labels != IGNORE)
    for name in names:
        if name not in columns and name not in HELPER_COLUMNS and name != "labels":
            columns[name] = _other_column(name, [row[name] for row in rows], frame)
    word_ids = per_token("word_ids", -1) if words and "word_ids" in names else None
    return Padded(columns, real, allowed, special | ~allowed, word_ids, [_mask_key(row) for row in rows])
