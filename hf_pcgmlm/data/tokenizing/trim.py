"""Trimming a tokenizer to the tokens that a corpus needs (Ushio et al., 2023).

A text whose tokens were all kept is split as before. WordPiece and Unigram then still find the same longest or
likeliest pieces, and BPE keeps every merge that leads to a kept token.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from tokenizers.pre_tokenizers import ByteLevel
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from ...errors import UsageError
from ...readers.documents import Document
from .encoder import TextEncoder
from .vocabulary import special_ids

_OTHER_CHARACTERS_SHARE = 0.1  # of the vocabulary is kept for characters that the corpus does not have
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
_PLACEHOLDER = re.compile(r"\[unused\d+]")
_DOCUMENTS_PER_BATCH = 256


def _kind(tokenizer: PreTrainedTokenizerBase) -> str:
    return type(tokenizer.backend_tokenizer.model).__name__ if tokenizer.is_fast else type(tokenizer).__name__


def is_trimmable(tokenizer: PreTrainedTokenizerBase) -> bool:
    return _kind(tokenizer) in ("WordPiece", "BPE", "Unigram")


def check_trimmable(tokenizer: PreTrainedTokenizerBase) -> None:
    if not is_trimmable(tokenizer):
        raise UsageError(
            f"vocab_size trims a WordPiece, BPE or Unigram tokenizer of the tokenizers library, and this is "
            f"{_kind(tokenizer)}; add --tokenizer_type to replace it"
        )


def count_tokens(tokenizer: PreTrainedTokenizerBase, documents: Iterable[Document]) -> np.ndarray:
    encoder, counts, remaining = TextEncoder(tokenizer), np.zeros(len(tokenizer), np.int64), iter(documents)
    while batch := list(islice(remaining, _DOCUMENTS_PER_BATCH)):
        if not all(isinstance(document, str) for document in batch):
            raise UsageError("the data holds token ids, which trimming would renumber; give the text instead")
        np.add.at(counts, np.fromiter(chain.from_iterable(encoder.encode(batch)), np.int64), 1)
    return counts


def _merges(model: dict) -> Iterator[tuple[str, str, str]]:
    """Each merge of a BPE model: its two parts and its result."""
    prefix = model.get("continuing_subword_prefix") or ""
    return ((left, right, left + right.removeprefix(prefix)) for left, right in model.get("merges", ()))


def _with_parts(token: str, parts: Mapping[str, list[str]], kept: set[str]) -> set[str]:
    """Return a token and all that it is merged from, without those that are kept already."""
    new, pending = set(), [token]
    while pending:
        if (each := pending.pop()) not in kept and each not in new:
            new.add(each)
            pending += parts.get(each, ())
    return new


def _tokens_to_keep(
    tokenizer: PreTrainedTokenizerBase, state: dict, counts: np.ndarray, size: int, fills: bool
) -> set[str]:
    model, tokens = state["model"], tokenizer.convert_ids_to_tokens(list(range(len(tokenizer))))
    prefix, suffix = (model.get(name) or "" for name in ("continuing_subword_prefix", "end_of_word_suffix"))
    parts: dict[str, list[str]] = defaultdict(list)
    for left, right, merged in _merges(model):
        parts[merged] += [left, right]
    kept: set[str] = set()

    def letters(token: str) -> str:
        return token.removeprefix(prefix).removesuffix(suffix) or token

    def keep(wanted: Iterable[str], limit: float) -> None:
        """Keep each token with all that it is merged from, as long as the vocabulary stays within `limit`."""
        for token in wanted:
            new = _with_parts(token, parts, kept)
            if len(kept) + len(new) <= limit:
                kept.update(new)

    used = [tokens[i] for i in np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]]
    characters = [token for token in tokens if token and len(letters(token)) == 1]
    if model["type"] == "WordPiece":  # it lists "##x" far from "x", and a word needs both
        characters.sort(key=letters)
    alphabet = {*"".join(map(letters, used)), *map(chr, range(128)), "▁"}
    if '"ByteLevel"' in json.dumps([state["pre_tokenizer"], state["normalizer"]]):
        alphabet.update(ByteLevel.alphabet())
    keep((tokens[i] for i in special_ids(tokenizer)), np.inf)
    keep((token for token in characters if letters(token) in alphabet), np.inf)
    keep((token for token in tokens if model.get("byte_fallback") and _BYTE_TOKEN.fullmatch(token)), np.inf)
    if len(kept) > size:
        raise UsageError(
            f"vocab_size must be at least {len(kept):,}, for the special tokens and the characters of this text"
        )
    keep(characters, len(kept) + int(_OTHER_CHARACTERS_SHARE * (size - len(kept))))
    others = (token for token in tokens if fills and token and not _PLACEHOLDER.fullmatch(token))
    keep(chain(used, others, characters), size)  # a vocabulary lists its commoner tokens first
    return kept


def _renumber_post_processor(step: dict | None, ids: dict[str, int]) -> None:
    if step is None:
        return
    for inner in step.get("processors", ()):
        _renumber_post_processor(inner, ids)
    for entry in step.get("special_tokens", {}).values():
        entry["ids"] = [ids[token] for token in entry["tokens"]]
    for role in {"cls", "sep"} & step.keys():
        step[role][1] = ids[step[role][0]]


def _renumber(state: dict, ids: dict[str, int]) -> None:
    """Change the content of a tokenizer.json, so that it has only these tokens, with these ids."""
    model = state["model"]
    if model["type"] == "Unigram":
        if model["unk_id"] is not None:
            model["unk_id"] = ids[model["vocab"][model["unk_id"]][0]]
        model["vocab"] = [entry for entry in model["vocab"] if entry[0] in ids]
    else:
        model["vocab"] = {token: ids[token] for token in model["vocab"] if token in ids}
    if model["type"] == "BPE":
        model["merges"] = [merge[:2] for merge in _merges(model) if all(token in ids for token in merge)]
    added = state["added_tokens"]
    state["added_tokens"] = [{**entry, "id": ids[entry["content"]]} for entry in added if entry["content"] in ids]
    state["padding"] = state["truncation"] = None
    _renumber_post_processor(state["post_processor"], ids)


def trim_tokenizer(
    tokenizer: PreTrainedTokenizerBase, documents: Iterable[Document], size: int, fills: bool = False
) -> PreTrainedTokenizerBase:
    """A copy of the tokenizer with at most `size` tokens, in their old order. docs/adapting.md says which.

    With `fills`, any room that the documents leave goes to the commonest other tokens.
    """
    check_trimmable(tokenizer)
    state, old_ids = json.loads(tokenizer.backend_tokenizer.to_str()), tokenizer.get_vocab()
    kept = _tokens_to_keep(tokenizer, state, count_tokens(tokenizer, documents), size, fills)
    _renumber(state, {token: i for i, token in enumerate(sorted(kept, key=old_ids.__getitem__))})
    with TemporaryDirectory() as whole, TemporaryDirectory() as trimmed:  # transformers then rebuilds its own class
        tokenizer.save_pretrained(whole)
        settings = json.loads(Path(whole, "tokenizer_config.json").read_bytes())
        settings.pop("added_tokens_decoder", None)  # it repeats the old ids
        Path(trimmed, "tokenizer_config.json").write_text(json.dumps(settings))
        Path(trimmed, "tokenizer.json").write_text(json.dumps(state))
        return AutoTokenizer.from_pretrained(trimmed)


def share_split_differently(old: PreTrainedTokenizerBase, new: PreTrainedTokenizerBase, texts: Sequence[str]) -> float:
    """The share of the old tokenizer's tokens in these documents that the new one does not give at the same place."""
    backends = (TextEncoder(each).backend for each in (old, new))
    encodings = (backend.encode_batch(list(texts), add_special_tokens=False) for backend in backends if backend)
    total = changed = 0
    for pair in zip(*encodings, strict=True):
        before, after = (set(zip(encoding.tokens, encoding.offsets, strict=True)) for encoding in pair)
        total, changed = total + len(before), changed + len(before - after)
    return changed / max(1, total)
