"""Tag schemes: from the tags of a sentence's words to its entities, and back."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import pairwise

Chunk = tuple[str, int, int]  # an entity's type, its first word, and the word after its last
# The marks of an entity's first, inner, last and only word. IO and IOB1 have BIO's marks.
SCHEMES = {"BIO": "BIIB", "BIOES": "BIES", "BILOU": "BILU", "BMES": "BMES"}
_TAG = re.compile(r"([BIESLUM]|[bieslum](?=[-_].))(?:[-_](.*))?", re.DOTALL)
_OUTSIDE = ("O", "o")
_NO_TYPE = "_"  # of a tag that is only a mark, as seqeval names it


def _parse(tag: str) -> tuple[str, str | None]:
    """A tag's mark and its entity type."""
    match = _TAG.fullmatch(tag)
    return (match[1].upper(), match[2] or _NO_TYPE) if match else ("O", None)


def entity_type(tag: str) -> str | None:
    return _parse(tag)[1]


def scheme_of(tags: Collection[str]) -> str | None:
    """The name in `SCHEMES` of the scheme that these tags belong to, or None if they do not mark entities."""
    parsed = {_parse(tag) for tag in tags if tag not in _OUTSIDE}
    marks = {mark for mark, _ in parsed}
    is_typed = any(kind != _NO_TYPE for _, kind in parsed)
    if not marks or not (is_typed or "B" in marks or marks <= set("IES")):  # S, M and L alone may well be sizes
        return None
    return next((name for name, allowed in SCHEMES.items() if marks <= set(allowed)), None)


def marks_entities(tags: Collection[str]) -> bool:
    return scheme_of(tags) is not None


def are_surely_entity_tags(tags: Collection[str]) -> bool:
    """Whether these cannot be the names of classes: they have `O`, and tags such as `B-PER`."""
    has_types = any(entity_type(tag) not in (None, _NO_TYPE) for tag in tags)
    return has_types and any(tag in _OUTSIDE for tag in tags) and marks_entities(tags)


def entities(tags: Sequence[str]) -> Iterator[Chunk]:
    """The entities, as the CoNLL scorer finds them: a tag that cannot continue an entity starts another."""
    kind, start, last_mark = None, 0, "O"
    for at, tag in enumerate([*tags, "O"]):
        mark, found = _parse(tag)
        if found != kind or mark in "BSU" or last_mark in "ESLU":
            if kind is not None:
                yield kind, start, at
            kind, start = found, at
        last_mark = mark


def tags_of(chunks: Iterable[Chunk], length: int, scheme: str = "BIO") -> list[str]:
    """The tags of a sentence of `length` words, for entities that do not overlap."""
    first, inner, last, only = tuple(SCHEMES[scheme])
    tags = ["O"] * length
    for kind, start, end in chunks:
        marks = only if end - start == 1 else first + inner * (end - start - 2) + last
        tags[start:end] = [mark if kind == _NO_TYPE else f"{mark}-{kind}" for mark in marks]
    return tags


def describe_scheme(sentences: Sequence[Sequence[str]]) -> str | None:
    """The scheme's usual name. Only the sentences tell IOB1, in which an entity starts with `I`, from BIO."""
    scheme = scheme_of({tag for tags in sentences for tag in tags})
    if scheme != "BIO":
        return scheme
    first_marks = [_parse(tags[start])[0] for tags in sentences for _, start, _ in entities(tags)]
    return "IOB1" if 2 * first_marks.count("I") > len(first_marks) else scheme


def can_follow(previous: str, tag: str, scheme: str) -> bool:
    """Return whether a scheme allows these two tags in a row. `O` stands for the start and the end of a sentence."""
    (last_mark, last_kind), (mark, kind) = _parse(previous), _parse(tag)
    if scheme == "IOB1":
        return mark != "B" or kind == last_kind
    first, inner, last, _ = tuple(SCHEMES[scheme])
    if scheme == "BIO":
        return mark != inner or kind == last_kind
    return mark in (inner, last) and kind == last_kind if last_mark in (first, inner) else mark not in (inner, last)


def followed_scheme(sentences: Sequence[Sequence[str]]) -> str | None:
    """Return the scheme whose rules these sentences keep, apart from slips in at most 1% of their entities."""
    if (scheme := describe_scheme(sentences)) is None:
        return None
    pairs = Counter(pair for tags in sentences for pair in pairwise(["O", *tags, "O"]))
    slips = sum(count for pair, count in pairs.items() if not can_follow(*pair, scheme))
    return scheme if 100 * slips <= sum(1 for tags in sentences for _ in entities(tags)) else None
