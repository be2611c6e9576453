"""Tag schemes: from the tags of a sentence's words to its entities, and back."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence

Chunk = tuple[str, int, int]  # an entity's type, its first word, and the word after its last
# The marks of an entity's first, inner, last and only word. IO and IOB1 have BIO's marks.
SCHEMES = {"BIO": "BIIB", "BIOES": "BIES", "BILOU": "BILU", "BMES": "BMES"}
_TAG = re.compile(r"([BIESLUM]|[bieslum](?=[-_].))(?:[-_](.*))?", re.DOTALL)
_OUTSIDE = ("O", "o")
NO_TYPE = "_"  # of a tag that is only a mark, as seqeval names it


def parse_tag(tag: str) -> tuple[str, str | None]:
    """A tag's mark and its entity type."""
    match = _TAG.fullmatch(tag)
    return (match[1].upper(), match[2] or NO_TYPE) if match else ("O", None)


def entity_type(tag: str) -> str | None:
    return parse_tag(tag)[1]


def scheme_of(tags: Collection[str]) -> str | None:
    """The name in `SCHEMES` of the scheme that these tags belong to, or None if they do not mark entities."""
    parsed = {parse_tag(tag) for tag in tags if tag not in _OUTSIDE}
    marks = {mark for mark, _ in parsed}
    is_typed = any(kind != NO_TYPE for _, kind in parsed)
    if not marks or not (is_typed or "B" in marks or marks <= set("IES")):  # S, M and L alone may well be sizes
        return None
    return next((name for name, allowed in SCHEMES.items() if marks <= set(allowed)), None)


def marks_entities(tags: Collection[str]) -> bool:
    return scheme_of(tags) is not None


def with_prefix(tag: str) -> str:
    """Return `B-PER` for `PER-B`, and any other tag as it is."""
    return tag if _TAG.fullmatch(tag) else re.sub(r"^(.+)[-_]([BIESLUM])$", r"\2-\1", tag)


def stray_tags(uses: Counter[str]) -> set[str]:
    """Return the tags that break the scheme which nearly all others follow, from how often each tag is used."""
    inside = {tag: parse_tag(tag) for tag in uses if tag not in _OUTSIDE}
    unmarked = {tag for tag, (mark, _) in inside.items() if mark == "O"}
    not_bio = {tag for tag, (mark, _) in inside.items() if mark not in "BI"}
    if 50 * sum(map(uses.__getitem__, not_bio)) <= sum(map(uses.__getitem__, inside)):
        return not_bio
    typed = [mark for mark, kind in inside.values() if kind not in (None, NO_TYPE)]
    return unmarked if len(typed) >= len(unmarked) and {"B", "I"} & set(typed) else set()


def entities(tags: Sequence[str]) -> Iterator[Chunk]:
    """The entities, as the CoNLL scorer finds them: a tag that cannot continue an entity starts another."""
    kind, start, last_mark = None, 0, "O"
    for at, tag in enumerate([*tags, "O"]):
        mark, found = parse_tag(tag)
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
        tags[start:end] = [mark if kind == NO_TYPE else f"{mark}-{kind}" for mark in marks]
    return tags


def describe_scheme(sentences: Sequence[Sequence[str]]) -> str | None:
    """The scheme's usual name. Only the sentences tell IOB1, in which an entity starts with `I`, from BIO."""
    scheme = scheme_of({tag for tags in sentences for tag in tags})
    if scheme != "BIO":
        return scheme
    first_marks = [parse_tag(tags[start])[0] for tags in sentences for _, start, _ in entities(tags)]
    return "IOB1" if 2 * first_marks.count("I") > len(first_marks) else scheme
