"""How much of a text a tokenizer loses: to its unknown token, and to normalizing beyond case and blanks."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ..corpus.packing import TextEncoder
from ..reading.documents import Document
from .kinds import share_in_long_runs

WARN_ABOVE, STOP_ABOVE = 0.005, 0.2


class Sampler:
    """Keeps the passages that go by: all of `total` characters, or about `most` from all over."""

    def __init__(self, total: int, most: int = 1 << 19) -> None:
        self.most = most
        self.total, self.texts, self.seen, self.taken = total, list[str](), 0, 0

    def watch(self, passages: Iterable[Document]) -> Iterator[Document]:
        for passage in passages:
            if isinstance(passage, str) and self.taken * self.total <= self.seen * self.most:
                self.texts.append(passage)
                self.taken += len(passage)
            self.seen += len(passage)
            yield passage


def _visible(texts: Iterable[str]) -> Counter[str]:
    """With each accent a character of its own, and without case, blanks or ligatures."""
    counts: Counter[str] = Counter()
    for character, count in Counter("".join(texts)).items():
        for part in "".join(unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", character).casefold()).split()):
            counts[part] += count
    return counts


def measure(tokenizer: Any, texts: Sequence[str]) -> dict[str, Any]:
    """The share of characters lost, and its main `cause`: marks, long words or unknown characters."""
    backend, unknown_id, whole = TextEncoder(tokenizer).backend, tokenizer.unk_token_id, _visible(texts)
    if backend is None or not whole:  # a tokenizer in Python does not say which characters a token stands for
        return {"lost_share": 0.0, "marks_share": 0.0, "cause": None}
    normal = map(backend.normalizer.normalize_str, texts) if backend.normalizer else texts
    dropped = whole - _visible(normal)
    unknown = [
        text[start:end]
        for text, encoding in zip(texts, backend.encode_batch(list(texts), add_special_tokens=False), strict=True)
        for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True)
        if token == unknown_id
    ]
    marks = sum(count for character, count in dropped.items() if unicodedata.category(character) == "Mn")
    cause = "marks" if 2 * marks > (lost := (dropped | _visible(unknown)).total()) else "characters"
    cause = "long words" if share_in_long_runs(unknown) > 0.5 and cause != "marks" else cause
    return {"lost_share": lost / whole.total(), "marks_share": marks / whole.total(), "cause": cause if lost else None}


def loss_warnings(found: dict[str, Any], trained: bool) -> list[str]:
    if found["lost_share"] <= WARN_ABOVE:
        return []
    how = {
        "marks": "it strips accents and vowel marks",
        "long words": "a word of over 100 characters is one unknown token",
        "characters": "they are unknown to it, or it drops them",
    }[found["cause"]]
    if not trained:
        remedy = "choose a model or a --tokenizer_name that suits the text, or train one from scratch"
    elif found["cause"] == "marks":
        remedy = "pass --strip_accents false"
    elif found["cause"] == "long words":
        remedy = "pass --tokenizer_type bpe, or char for proteins, or kmer for DNA"
    else:
        remedy = "pass --tokenizer_type bpe, which loses nothing, or a larger --vocab_size"
    return [f"the tokenizer loses {found['lost_share']:.1%} of the characters: {how}; {remedy}"]
