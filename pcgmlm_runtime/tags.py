"""Tag schemes: what a tag such as `B-PER` says, and where in a sentence's tags its entities lie."""

import re
from collections.abc import Collection, Iterator, Sequence
from functools import lru_cache

TaggedSpan = tuple[str, int, int]  # an entity's type, its first word, and the word after its last
# The marks of an entity's first, inner, last and only word. IO and IOB1 have BIO's marks.
SCHEMES = {"BIO": "BIIB", "BIOES": "BIES", "BILOU": "BILU", "BMES": "BMES"}
TAG = re.compile(r"([BIESLUM]|[bieslum](?=[-_].))(?:[-_](.*))?", re.DOTALL)
OUTSIDE = ("O", "o")
NO_TYPE = "_"  # of a tag that is only a mark, as seqeval names it
ParsedTag = tuple[str, str | None]


@lru_cache(1 << 14)
def parse_tag(tag: str) -> ParsedTag:
    """Return a tag's mark and its entity type."""
    match = TAG.fullmatch(tag)
    return (match[1].upper(), match[2] or NO_TYPE) if match else ("O", None)


def entity_type(tag: str) -> str | None:
    return parse_tag(tag)[1]


def scheme_of(tags: Collection[str]) -> str | None:
    """Return the name in `SCHEMES` of the scheme that these tags belong to, or None if they do not mark entities."""
    parsed = {parse_tag(tag) for tag in tags if tag not in OUTSIDE}
    marks = {mark for mark, _ in parsed}
    is_typed = any(kind != NO_TYPE for _, kind in parsed)
    if not marks or not (is_typed or "B" in marks or marks <= set("IES")):  # S, M and L alone may well be sizes
        return None
    return next((name for name, allowed in SCHEMES.items() if marks <= set(allowed)), None)


def marks_entities(tags: Collection[str]) -> bool:
    return scheme_of(tags) is not None


def continues(previous: ParsedTag, tag: ParsedTag) -> bool:
    """Return whether a word belongs with the word before it, as the CoNLL scorer decides that."""
    (last_mark, last_kind), (mark, kind) = previous, tag
    return kind == last_kind and mark not in "BSU" and last_mark not in "ESLU"


def entities(tags: Sequence[str]) -> Iterator[TaggedSpan]:
    """Yield the entities of one sentence. A tag that cannot continue an entity starts another."""
    previous, start = parse_tag("O"), 0
    for at, tag in enumerate(map(parse_tag, [*tags, "O"])):
        if not continues(previous, tag):
            if previous[1] is not None:
                yield previous[1], start, at
            start = at
        previous = tag


def can_follow(previous: ParsedTag, tag: ParsedTag, scheme: str) -> bool:
    """Return whether a scheme allows these two tags in a row. `O` stands for the start and the end of a sentence."""
    (last_mark, last_kind), (mark, kind) = previous, tag
    if scheme == "IOB1":
        return mark != "B" or kind == last_kind
    first, inner, last, _ = tuple(SCHEMES[scheme])
    if scheme == "BIO":
        return mark != inner or kind == last_kind
    return mark in (inner, last) and kind == last_kind if last_mark in (first, inner) else mark not in (inner, last)


def tag_of_part(tag: str, is_first: bool, is_last: bool, scheme: str) -> str:
    """Return the tag of one part of a word that has this tag: `I-PER` for the second part of a `B-PER`."""
    (mark, kind), (first, inner, last, only) = parse_tag(tag), tuple(SCHEMES[scheme])
    if kind is None:
        return tag
    begins, ends = is_first and mark in (first, only), is_last and mark in (last, only)
    return ((inner, last), (first, only))[begins][ends] + tag[1:]
