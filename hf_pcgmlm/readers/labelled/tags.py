"""A tag for each word: tag schemes, entities given as character spans, and the rules that split words."""

import re
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import regex

from pcgmlm_runtime.tags import NO_TYPE, OUTSIDE, SCHEMES, TAG, TaggedSpan, can_follow, entities, parse_tag, scheme_of
from pcgmlm_runtime.words import CHARACTER, STARTS_WITH_LETTER, UNIT, Span, WordSplitter, infix_pattern

from ...errors import UsageError
from ..documents import ReadCounts
from ..lines import plain_name
from .cells import as_number, parsed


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


_LABEL_KEYS = ("label", "labels", "type", "entitygroup", "entity")
_RANGE_KEYS = ("span", "offsets")
_OVERLAPS = "spans overlap another span, and are left out; of two, the longer one is kept"
STARTS_INSIDE, ENDS_INSIDE = (f"spans {x} inside a word, and are widened to whole words" for x in ("start", "end"))
_RECOUNTED = "texts have spans that fit only when emoji, accents, CRLF or leading spaces are counted in another way"
_GRAPHEME = regex.compile(r"\X")


class Annotation(NamedTuple):
    start: int
    end: int
    label: object
    quoted: str | None  # the entity's text, where the tool exports it


def _offset(value: object) -> int | None:
    """A table or a script may have written 12 as "12" or 12.0."""
    number = as_number(str(value))
    return int(number) if number is not None and number.is_integer() else None


def _annotations(item: object) -> list[Annotation] | None:
    """What one item of a list of spans says, or None if it is no span. Label Studio gives a span a list of labels."""
    if isinstance(item, list | tuple) and len(item) == 3 and isinstance(item[2], str):
        item = dict(zip(("start", "end", "label"), item, strict=True))
    if not isinstance(item, dict):
        return None
    fields = {plain_name(key).removesuffix("offset").removesuffix("char"): value for key, value in item.items()}
    for name in _RANGE_KEYS:  # such as {"name": "Oslo", "span": [29, 33], "type": "LOC"}
        if isinstance(both := fields.get(name), list) and len(both) == 2:
            fields = {"start": both[0], "end": both[1], "text": fields.get("name"), **fields}
    start, end, quoted = _offset(fields.get("start")), _offset(fields.get("end")), fields.get("text")
    label = next((fields[key] for key in _LABEL_KEYS if fields.get(key) is not None), None)
    if start is None or end is None or label is None:
        return None
    labels = [] if fields.get("answer") in ("reject", "ignore") else label if isinstance(label, list) else [label]
    return [Annotation(start, end, each, quoted if isinstance(quoted, str) else None) for each in labels]


def _items(cell: object) -> object:
    value = parsed(cell)
    return value.get("entities", [value]) if isinstance(value, dict) else value  # spaCy nests them


def holds_spans(cell: object) -> bool:
    items = _items(cell)
    return isinstance(items, list) and bool(items) and _annotations(items[0]) is not None


def read_annotations(cell: object, where: str) -> Iterator[Annotation]:
    items = _items(cell)
    for item in items if isinstance(items, list) else [items]:
        if (found := _annotations(item)) is None:
            raise UsageError(f"{where}: expected a span with a start, an end and a label, found {item!r:.80}")
        yield from found


def _offset_tables(text: str) -> Iterator[list[int]]:
    """For each other way in which tools count, the character that each offset stands for."""
    if text[0] == " ":  # the space belongs to a table's separator
        yield list(range(len(text) - len(text.lstrip(" ")), len(text)))
    has_crlf, is_wide = "\r\n" in text, max(text) > "\uffff"
    characters = list(range(len(text)))
    merged = [at for at in characters if not (at and text[at - 1 : at + 1] == "\r\n")]
    if has_crlf:
        yield merged
    if is_wide:  # JavaScript counts UTF-16 code units
        for table in (characters, merged):
            yield [at for at in table for _ in range(1 + (text[at] > "\uffff"))]
    if not text.isascii():  # a letter with its accents as one
        yield [match.start() for match in _GRAPHEME.finditer(text)]


def _readings(text: str, annotations: list[Annotation]) -> Iterator[list[Annotation]]:
    """The spans as they are, and then with their offsets counted in each other way."""
    yield annotations
    for table in _offset_tables(text) if annotations else ():
        starts = [*table, len(text)]
        if all(0 <= each.start <= each.end < len(starts) for each in annotations):
            yield [each._replace(start=starts[each.start], end=starts[each.end]) for each in annotations]


def _fault(annotation: Annotation, text: str) -> str | None:
    start, end, _, quoted = annotation
    if not 0 <= start < end <= len(text):
        return f"the span from {start} to {end} does not lie within the text's {len(text):,} characters"
    found, expected = (regex.sub(r"\\n|\W", "", each) for each in (text[start:end], quoted or ""))
    if quoted and found.casefold() != expected.casefold():
        return f"the span from {start} to {end} covers {text[start:end]!r:.80}, but its text is {quoted!r:.80}"
    return None


def _word_range(annotation: Annotation, starts: list[int], ends: list[int]) -> Span:
    """The first word that the span touches, and the word after the last."""
    return bisect_right(ends, annotation.start), bisect_left(starts, annotation.end)


def _misfit(annotations: list[Annotation], text: str, starts: list[int], ends: list[int]) -> tuple[int, int]:
    """How many spans are impossible, and how many of their ends are not a word's."""
    faults = sum(_fault(each, text) is not None for each in annotations)
    known_starts, known_ends = set(starts), set(ends)
    return faults, sum((each.start not in known_starts) + (each.end not in known_ends) for each in annotations)


def tag_words(
    text: str, annotations: list[Annotation], splitter: WordSplitter, where: str, counts: ReadCounts
) -> tuple[list[Span], list[str]]:
    """Return where a text's words lie, and their BIO tags. Every span that is changed or left out is counted."""
    words = splitter.split(text)
    starts, ends = [start for start, _ in words], [end for _, end in words]
    best = min(_readings(text, annotations), key=lambda reading: _misfit(reading, text, starts, ends))
    if best is not annotations:
        counts.note(_RECOUNTED, where)
    if fault := next(filter(None, (_fault(each, text) for each in best)), None):
        raise UsageError(f"{where}: {fault}")
    chunks: list[TaggedSpan] = []
    taken = [False] * len(words)
    for each in sorted(best, key=lambda each: (each.start - each.end, each.start)):
        first, last = _word_range(each, starts, ends)
        if first >= last:
            counts.skipped["spans without a word"] += 1
        elif any(taken[first:last]):
            counts.skipped["overlapping spans"] += 1
            counts.note(_OVERLAPS, where)
        else:
            if starts[first] < each.start or each.end < ends[last - 1]:
                counts.note(STARTS_INSIDE if starts[first] < each.start else ENDS_INSIDE, where)
            taken[first:last] = [True] * (last - first)
            chunks.append((str(each.label), first, last))
    return words, tags_of(chunks, len(words))


def learn_splitter(sentences: Iterable[Sequence[str]]) -> WordSplitter:
    """Return the splitter that comes closest to the way in which these sentences were split."""
    outcomes: defaultdict[str, Counter[str]] = defaultdict(Counter)
    seen: set[str] = set()
    for words in sentences:
        seen.update(words)
        units = [(index, unit) for index, word in enumerate(words) for unit in UNIT.findall(word)]
        for left, middle, right in zip(units, units[1:], units[2:], strict=False):
            if pattern := infix_pattern(left[1], middle[1], right[1]):
                before, after = ((" " if middle[0] != other[0] else "") for other in (left, right))
                outcomes[pattern][pattern[0] + before + pattern[1:-1] + after + pattern[-1]] += 1
    if all(len(CHARACTER.findall(word)) < 2 for word in seen) and any(map(STARTS_WITH_LETTER.match, seen)):
        return WordSplitter(characters=True)
    usual = {pattern: found.most_common(1)[0][0] for pattern, found in sorted(outcomes.items())}
    return WordSplitter(infixes={pattern: split for pattern, split in usual.items() if split.count(" ") < 2})
