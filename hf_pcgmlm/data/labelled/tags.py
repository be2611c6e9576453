"""Tags in labelled data: which scheme they follow, and how to write entities in one. The runtime reads them."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import pairwise

from pcgmlm_runtime.tags import NO_TYPE, OUTSIDE, SCHEMES, TAG, TaggedSpan, can_follow, entities, parse_tag, scheme_of


def with_prefix(tag: str) -> str:
    """Return `B-PER` for `PER-B`, and any other tag as it is."""
    return tag if TAG.fullmatch(tag) else re.sub(r"^(.+)[-_]([BIESLUM])$", r"\2-\1", tag)


def stray_tags(uses: Counter[str]) -> set[str]:
    """Return the tags that break the scheme which nearly all others follow, from how often each tag is used."""
    inside = {tag: parse_tag(tag) for tag in uses if tag not in OUTSIDE}
    unmarked = {tag for tag, (mark, _) in inside.items() if mark == "O"}
    not_bio = {tag for tag, (mark, _) in inside.items() if mark not in "BI"}
    if 50 * sum(map(uses.__getitem__, not_bio)) <= sum(map(uses.__getitem__, inside)):
        return not_bio
    typed = [mark for mark, kind in inside.values() if kind not in (None, NO_TYPE)]
    return unmarked if len(typed) >= len(unmarked) and {"B", "I"} & set(typed) else set()


def tags_of(chunks: Iterable[TaggedSpan], length: int, scheme: str = "BIO") -> list[str]:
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


def followed_scheme(sentences: Sequence[Sequence[str]]) -> str | None:
    """Return the scheme whose rules these sentences keep, apart from slips in at most 1% of their entities."""
    if (scheme := describe_scheme(sentences)) is None:
        return None
    pairs = Counter(pair for tags in sentences for pair in pairwise(["O", *tags, "O"]))
    slips = sum(count for (a, b), count in pairs.items() if not can_follow(parse_tag(a), parse_tag(b), scheme))
    return scheme if 100 * slips <= sum(1 for tags in sentences for _ in entities(tags)) else None
