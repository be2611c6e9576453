"""From documents to token ids, as the tokenizer itself would give them, and how much of a text that loses."""

import hashlib
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import TypedDict

import numpy as np
import tokenizers
from transformers import PreTrainedTokenizerBase

from pcgmlm_runtime.tokenizer import Template, Tokenizer

from ...readers.documents import Document
from .kinds import share_in_long_runs
from .vocabulary import check_ids


class TextEncoder(Tokenizer):
    """The runtime's tokenizer for any tokenizer of transformers, also one that is written in Python.

    `backend` is a private copy of its Rust tokenizer, or None. With `serial`, only the calling thread does the work.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, serial: bool = False) -> None:
        self.tokenizer, self.serial = tokenizer, serial
        is_fast = getattr(tokenizer, "is_fast", False)
        backend = tokenizers.Tokenizer.from_str(tokenizer.backend_tokenizer.to_str()) if is_fast else None
        roles = {role: getattr(tokenizer, f"{role}_token_id") for role in ("unk", "cls", "sep")}
        super().__init__(backend, roles, tokenizer.truncation_side == "left")

    def _template(self, texts: int) -> Template:
        if self.backend is not None:
            return super()._template(texts)
        found = self.tokenizer(*["a"] * texts, return_special_tokens_mask=True, return_token_type_ids=True)
        return Template.of(found["input_ids"], found["token_type_ids"], found["special_tokens_mask"], texts)

    def __reduce__(self) -> tuple[type, tuple[PreTrainedTokenizerBase, bool]]:
        return TextEncoder, (self.tokenizer, self.serial)  # a pickled backend forgets `encode_special_tokens`

    def digest(self) -> str:
        """A hash of everything that decides the ids."""
        tokenizer = self.tokenizer
        if self.backend is not None:
            state = self.backend.to_str()
        else:
            vocabulary = sorted(tokenizer.get_vocab().items()), tokenizer.added_tokens_decoder
            state = repr((type(tokenizer), vocabulary, tokenizer.init_kwargs))
        return hashlib.sha256((state + repr(tokenizer.special_tokens_map)).encode()).hexdigest()

    def _strip_special_tokens(self, ids: list[int]) -> list[int]:
        check_ids(np.array(ids), len(self.tokenizer), "an example of the data")
        ids = [i for i in ids if i != self.tokenizer.pad_token_id]
        ids = ids[len(self.prefix) :] if ids[: len(self.prefix)] == self.prefix else ids
        return ids[: -len(self.suffix)] if self.suffix and ids[-len(self.suffix) :] == self.suffix else ids

    def _encode_in_python(self, text: str) -> list[int]:
        """Cut through each literal special token, which then is ordinary text.

        In Python, `split_special_tokens` would also switch off added tokens, and ESM's splitting into residues.
        """
        special = "|".join(map(re.escape, self.tokenizer.all_special_tokens))
        cuts = [match.start() + 1 for match in re.finditer(special, text) if match[0]]
        parts = (text[start:end] for start, end in pairwise([0, *cuts, len(text)]))
        tokens = [token for part in parts for token in self.tokenizer.tokenize(part)]
        return self.tokenizer.convert_tokens_to_ids(tokens)

    def encode_texts(self, texts: list[str]) -> list[list[int]]:
        if self.backend is None:
            return list(map(self._encode_in_python, texts))
        # A batch runs on the library's thread pool, whose size is fixed at first use. A batch of one stays on ours.
        batches, encode = [[text] for text in texts] if self.serial else [texts], super().encode_texts
        return [ids for batch in batches for ids in encode(batch)]

    def encode(self, documents: Sequence[Document]) -> list[list[int]]:
        """The ids of each document. One that already is a list of ids only loses its padding and special tokens."""
        encoded = iter(self.encode_texts([document for document in documents if isinstance(document, str)]))
        return [next(encoded) if isinstance(each, str) else self._strip_special_tokens(each) for each in documents]


WARN_ABOVE, STOP_ABOVE = 0.005, 0.2  # shares of the characters
_MANY_UNKNOWN = 0.05  # a share of the tokens
_CAUSES = {  # how characters are lost, and the remedy where the run trains the tokenizer
    "marks": ("it strips accents and vowel marks", "pass --strip_accents false"),
    "long words": ("a word of over 100 characters is one unknown token", "pass --tokenizer_type bpe, char or kmer"),
    "characters": ("they are unknown to it, or it drops them", "pass --tokenizer_type bpe, or a larger --vocab_size"),
}


class Coverage(TypedDict):
    lost_share: float
    marks_share: float  # the part of `lost_share` that is accents and vowel marks
    cause: str  # the main one: "marks", "long words" or "characters"


class Sampler:
    """Keeps an even sample of about `size` characters from the `total` that pass through `watch`."""

    def __init__(self, total: int, size: int = 1 << 19) -> None:
        self.total, self.size = total, size
        self.texts: list[str] = []
        self.seen = self.taken = 0

    def watch(self, passages: Iterable[Document]) -> Iterator[Document]:
        for passage in passages:
            if isinstance(passage, str) and self.taken * self.total <= self.seen * self.size:
                self.texts.append(passage)
                self.taken += len(passage)
            self.seen += len(passage)
            yield passage


def _visible(texts: Iterable[str]) -> Counter[str]:
    """Count characters, with each accent on its own, and ignoring case, whitespace and ligatures."""
    counts: Counter[str] = Counter()
    for character, count in Counter("".join(texts)).items():
        for part in "".join(unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", character).casefold()).split()):
            counts[part] += count
    return counts


def measure(tokenizer: PreTrainedTokenizerBase, texts: Sequence[str]) -> Coverage:
    """Find the share of the characters that the tokenizer loses, and why."""
    backend, unknown_id, whole = TextEncoder(tokenizer).backend, tokenizer.unk_token_id, _visible(texts)
    if backend is None or not whole:  # a Python tokenizer does not say which characters a token stands for
        return Coverage(lost_share=0.0, marks_share=0.0, cause="characters")
    normal = map(backend.normalizer.normalize_str, texts) if backend.normalizer else texts
    dropped = whole - _visible(normal)
    unknown = [
        text[start:end]
        for text, encoding in zip(texts, backend.encode_batch(list(texts), add_special_tokens=False), strict=True)
        for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True)
        if token == unknown_id
    ]
    marks = sum(count for character, count in dropped.items() if unicodedata.category(character) == "Mn")
    lost = (dropped | _visible(unknown)).total()
    cause = "marks" if 2 * marks > lost else "long words" if share_in_long_runs(unknown) > 0.5 else "characters"
    return Coverage(lost_share=lost / whole.total(), marks_share=marks / whole.total(), cause=cause)


def loss_warnings(coverage: Coverage, trained: bool) -> list[str]:
    if coverage["lost_share"] <= WARN_ABOVE:
        return []
    how, remedy = _CAUSES[coverage["cause"]]
    if not trained:
        remedy = "choose a model or a --tokenizer_name that suits the text, or train one from scratch"
    return [f"the tokenizer loses {coverage['lost_share']:.1%} of the characters: {how}; {remedy}"]


def unknown_share(counts: np.ndarray, tokenizer: PreTrainedTokenizerBase) -> float:
    unknown = tokenizer.unk_token_id
    return 0.0 if unknown is None else float(counts[unknown] / max(1, counts.sum()))


def tokenizer_warnings(share: float) -> list[str]:
    message = f"{share:.1%} of the tokens are unknown to the tokenizer, which does not suit this text"
    return [f"{message}; use or train another"] if share > _MANY_UNKNOWN else []


def suitability_warnings(
    tokenizer: PreTrainedTokenizerBase, texts: Sequence[str], unknown: float | None = None
) -> list[str]:
    """Warn if a given tokenizer loses much of these texts. `unknown` is the share of unknown tokens, if it is known."""
    if unknown is None:
        ids = [i for each in TextEncoder(tokenizer).encode(texts) for i in each]
        unknown = unknown_share(np.bincount(ids, minlength=len(tokenizer)), tokenizer)
    return loss_warnings(measure(tokenizer, texts), trained=False) + tokenizer_warnings(unknown)
