"""The labels of examples that have been read: what kind they are, and the checks that hold for every format."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import accumulate, chain, pairwise
from pathlib import Path

from pcgmlm_runtime.settings import MULTI_LABEL, SINGLE_LABEL
from pcgmlm_runtime.tags import entities, entity_type, scheme_of

from ...errors import UsageError
from ..documents import ReadCounts
from ..lines import read_lines
from .cells import as_number, label_spelling
from .examples import Example, spans_when_joined
from .layout import Hints
from .tags import stray_tags, tags_of, with_prefix

_ROUND_FRACTIONS = {"0", "5", "25", "50", "75"}


def split_labels(cell: str) -> list[str]:
    return [name.strip() for name in re.split("[,;|]", cell) if name.strip()]


def _are_decimals(joined: dict[str, list[str]], alone: set[str]) -> bool:
    """Whether numbers such as `2,5` cannot reasonably be pairs of class ids."""
    pairs = list(joined.values())
    if not all(name.isdecimal() for name in alone if as_number(name) is not None):
        return True
    if any(whole == part or not (whole + part).isdecimal() or re.match(r"0\d", part) for whole, part in pairs):
        return True
    fractions = {fraction for _, fraction in pairs}
    unseen = fractions - alone - {whole for whole, _ in pairs}
    if fractions <= _ROUND_FRACTIONS:
        return unseen == fractions or len(pairs) > 2
    return len(unseen) >= 5 and 2 * len(unseen) > len(fractions)


def _joins_labels(joined: dict[str, list[str]], alone: set[str]) -> bool | None:
    """Whether the cells with a separator hold several labels each. None if they could also be one label."""
    if all(as_number(cell) is not None and len(parts) == 2 for cell, parts in joined.items()):
        return False if _are_decimals(joined, alone) else None
    uses = Counter(name for parts in joined.values() for name in set(parts))
    if 2 * len(alone & uses.keys()) > len(uses):
        return True
    reused = {name for name, count in uses.items() if count > 1 or name in alone}
    if not reused:
        return False
    if any(";" in cell or "|" in cell for cell in joined):
        return None
    # Commas are common in the names of classes, as in "Yes, often" or "Science, Physics".
    places = {(name, place) for parts in joined.values() for place, name in enumerate(parts)}
    is_hierarchy = len(places) == len(uses) and not alone & uses.keys()
    return False if is_hierarchy or all(len(reused.intersection(parts)) < 2 for parts in joined.values()) else None


def has_several_labels(examples: Sequence[Example]) -> bool:
    """Whether lists, or cells such as `billing|app`, hold several labels. What can be read either way is refused."""
    lists = {tuple(example.label) for example in examples if isinstance(example.label, list)}
    if any(example.probabilities and isinstance(example.label, list) for example in examples):
        return True
    if lists and (max(map(len, lists)) > 1 or len(lists - {()}) < 2):
        return True
    cells = {example.label for example in examples if isinstance(example.label, str)}
    joined = {cell: parts for cell in cells if len(parts := split_labels(cell)) > 1}
    found = None if lists else bool(joined) and _joins_labels(joined, cells - joined.keys())
    if found is not None:
        return found
    example = next(e for e in examples if e.label and (isinstance(e.label, list) or e.label in joined))
    is_number = as_number(example.label) is not None
    what, other = ("a number", "regression") if is_number else ("one label", "single_label_classification")
    raise UsageError(
        f"{example.where}: {example.label!r} may be several labels, or {what}; "
        f"pass --problem_type multi_label_classification or --problem_type {other}"
    )


_INFERENCE_CLASSES = {"entailment", "neutral", "contradiction", "-"}  # SNLI writes - where its annotators differ


def _rename(examples: Sequence[Example], new: Callable[[str], str]) -> Counter[str]:
    """Rename the labels in place, and count the new names."""
    for e in examples:
        e.label = new(e.label) if isinstance(e.label, str) else list(map(new, e.label))
        if isinstance(e.probabilities, dict):
            e.probabilities = {new(name): value for name, value in e.probabilities.items()}
    return Counter(name for example in examples for name in example.mentioned_labels)


def _merge_spellings(examples: Sequence[Example], known: Sequence[str], merge: bool | None, counts: ReadCounts) -> None:
    """Give `Pos` and `pos`, or `1.0` and `1`, one name: the model's, or else the commonest. Ids become its names."""
    uses, ids = _rename(examples, str), {str(i): name for i, name in enumerate(known)}
    ranked = [*known, *sorted(uses, key=lambda name: (name.endswith(".0"), -uses[name], name))]
    usual = {label_spelling(name): name for name in reversed(ranked)}
    new = {name: usual[label_spelling(name)] for name in uses.keys() - {*known, *usual.values()} if merge is not False}
    for example, name in ((e, label) for e in examples for label in e.labels if label in new):
        if merge is None and len(name) < 3 and name.isalpha() and new[name] in uses:  # the genotypes Aa and AA differ
            raise UsageError(f"{example.where}: {name!r} may be {new[name]!r}; pass --merge_labels true or false")
        counts.note(f"labels {name!r} are read as {new[name]!r}", example.where)
    if {*map(label_spelling, uses)} <= ids.keys() and ids.keys().isdisjoint(map(label_spelling, known)):
        new = {name: ids[label_spelling(name)] for name in uses}
    _rename(examples, lambda name: new.get(name, name))


def _settle_tags(examples: Sequence[Example], hints: Hints) -> None:
    """Write entity tags with prefixes, refuse a tag that breaks their scheme, and split words of unspaced scripts."""
    if not (uses := _rename(examples, str)).keys() <= set(hints.labels):
        if "O" in uses and 2 * sum(with_prefix(tag) != tag for tag in uses) >= len(uses) - 1:
            uses = _rename(examples, with_prefix)
        if strays := stray_tags(uses):
            e, at = next((e, at) for e in examples for at, tag in enumerate(e.labels) if tag in strays)
            where = f"{e.where.rpartition(' ')[0]} {e.lines[at]}" if e.lines else e.where
            raise UsageError(f"{where}: the tag {e.labels[at]!r} is not of the scheme that the others follow; mend it")
        if uses.most_common(1)[0][0] == "O" and not any(map(entity_type, uses)):  # such as `person` and `O`
            for e in examples:
                pairs = pairwise(["O", *e.labels])
                e.label = [tag if tag == "O" else f"{'I' if tag == previous else 'B'}-{tag}" for previous, tag in pairs]
    scheme = scheme_of(_rename(examples, str))
    for e in examples:
        parts = [[word[start:end] for start, end in hints.splitter.split_word(word)] for word in e.text]
        if len(parts) == len(e.labels) < (starts := [0, *accumulate(map(len, parts))])[-1]:
            chunks = ((kind, starts[first], starts[last]) for kind, first, last in entities(e.labels))
            repeated = [tag for tag, each in zip(e.labels, parts, strict=True) for _ in each]
            e.whole_text, e.word_spans = " ".join(e.text), spans_when_joined(e.text, hints.splitter)
            e.text, e.label = list(chain(*parts)), tags_of(chunks, starts[-1], scheme) if scheme else repeated


_SUM_TOLERANCE = 0.1  # of probabilities that were rounded, or that leave out the least likely classes


def _named_probabilities(example: Example, names: Sequence[str], are_lists: bool) -> dict[str, float]:
    """Return an example's probabilities by class. An example with plain labels is certain of them."""
    given, is_vector = example.probabilities, are_lists and isinstance(example.label, list)
    if given is None and is_vector and set(example.label) <= {"0", "1"}:
        given = list(map(float, example.label))
    if not isinstance(given, list):
        return given or dict.fromkeys(example.labels, 1.0)
    if not names:
        raise UsageError(f"{example.where}: a list of probabilities names no class; give their names with --labels")
    if len(given) != len(names):
        raise UsageError(f"{example.where}: there are {len(given)} probabilities for the {len(names)} classes {names}")
    return dict(zip(names, given, strict=True))


def _settle_probabilities(examples: Sequence[Example], hints: Hints) -> None:
    """Name the probabilities, and give each example the label that they choose: the likeliest, or all likely ones."""
    are_lists = any(isinstance(example.probabilities, list) for example in examples)
    named = [_named_probabilities(example, hints.labels, are_lists) for example in examples]
    sums = [sum(each.values()) for each in named]
    are_several = hints.problem_type == MULTI_LABEL or (not hints.problem_type and max(sums) > 1 + _SUM_TOLERANCE)
    for example, probabilities, total in zip(examples, named, sums, strict=True):
        if are_several:
            example.label, example.probabilities = [name for name, x in probabilities.items() if x > 0.5], probabilities
            continue
        if hints.problem_type not in (None, SINGLE_LABEL):
            raise UsageError(f"{example.where}: probabilities are no label for {hints.problem_type}")
        if not total or (total < 1 - _SUM_TOLERANCE and not hints.problem_type):
            raise UsageError(
                f"{example.where}: the probabilities add up to {total:.2g}; if a text may have no label or several, "
                f"pass --problem_type {MULTI_LABEL}" + (f", and otherwise {SINGLE_LABEL}" if total else "")
            )
        example.probabilities = {name: value / total for name, value in probabilities.items()}
        example.label = max(probabilities, key=probabilities.__getitem__)


def normalize_labels(splits: Sequence[list[Example]], hints: Hints, merge: bool | None, counts: ReadCounts) -> None:
    """Make the labels of all splits agree, in place, and leave out the examples that turn out to have none."""
    examples = list(chain(*splits))
    if all(isinstance(example.text, list) for example in examples):
        _merge_spellings(examples, hints.labels, merge, counts)
        return _settle_tags(examples, hints)
    for split in splits:
        if any(example.probabilities for example in split):
            _settle_probabilities(split, hints)
    if hints.problem_type == "single_label_classification":
        for e in examples:
            e.label = e.label[0] if isinstance(e.label, list) and len(e.label) == 1 else e.label
    names = set(hints.labels) or {example.label for example in splits[0] if isinstance(example.label, str)}
    are_numbers = hints.problem_type == "regression" or any((as_number(name) or 0) % 1 for name in names)
    empty: list[object] = ["-"] if "-" not in names or names == _INFERENCE_CLASSES or are_numbers else []
    empty += [[]] if hints.problem_type == "single_label_classification" else []
    for split in filter(None, splits):
        if not (kept := [example for example in split if example.label not in empty]):
            raise UsageError(f"{split[0].where}: no example has a label; each has {split[0].label!r}")
        counts.skipped["without a label"] += len(split) - len(kept)
        split[:] = kept
    if not are_numbers:
        _merge_spellings(list(chain(*splits)), hints.labels, merge, counts)


def read_class_names(given: Sequence[str], encoding: str | None) -> dict[str, str]:
    """Return the description of each class of `--labels`: names, or a file with a name and a description on each line.

    A class without a description gets its name, as words.
    """
    if len(given) == 1 and Path(given[0]).expanduser().is_file():
        lines = [line for _, line in read_lines(Path(given[0]).expanduser(), encoding) if line.strip()]
        entries = [re.split("\t" if "\t" in line else "[:,]", line, maxsplit=1) for line in lines]
    else:
        entries = [[name] for each in given for name in (each.split(",") if len(given) == 1 else [each])]
    names = [unicodedata.normalize("NFC", entry[0].strip()) for entry in entries]
    if len(names) < 2 or not all(names):
        raise UsageError(f"labels takes two or more names, or a file that lists them; got {' '.join(given)!r}")
    if repeated := [name for name, times in Counter(names).items() if times > 1]:
        raise UsageError(f"labels names the class {repeated[0]!r} twice")
    descriptions = ("".join(entry[1:]).strip() for entry in entries)
    return {name: text or as_words(name) for name, text in zip(names, descriptions, strict=True)}


def as_words(name: str) -> str:
    """Return a name such as `card_not_working` or `CardNotWorking` as a reader would say it."""
    return re.sub(r"_+|(?<=[a-z])(?=[A-Z])", " ", name).strip()
