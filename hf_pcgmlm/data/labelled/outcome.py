"""The checks and the clean-up of examples that have been read, which are the same for every format."""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import accumulate, chain, pairwise

from pcgmlm_runtime.tags import entities, entity_type, scheme_of

from ...errors import UsageError
from ..reading.documents import ReadCounts
from .cells import as_number, label_spelling
from .examples import Example, spans_when_joined
from .layout import Hints
from .tags import stray_tags, tags_of, with_prefix

_INFERENCE_CLASSES = {"entailment", "neutral", "contradiction", "-"}  # SNLI writes - where its annotators differ


def _rename(examples: Sequence[Example], new: Callable[[str], str]) -> Counter[str]:
    """Rename the labels in place, and count the new names."""
    for e in examples:
        e.label = new(e.label) if isinstance(e.label, str) else list(map(new, e.label))
    return Counter(name for example in examples for name in example.labels)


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


def settle(splits: Sequence[list[Example]], hints: Hints, merge: bool | None, counts: ReadCounts) -> None:
    """Make the labels of all splits agree, in place, and leave out the examples that turn out to have none."""
    examples = list(chain(*splits))
    if all(isinstance(example.text, list) for example in examples):
        _merge_spellings(examples, hints.labels, merge, counts)
        return _settle_tags(examples, hints)
    if hints.problem_type == "single_label_classification":
        for e in examples:
            e.label = e.label[0] if isinstance(e.label, list) and len(e.label) == 1 else e.label
    names = set(hints.labels) or {example.label for example in splits[0] if isinstance(example.label, str)}
    are_numbers = hints.problem_type == "regression" or any((as_number(name) or 0) % 1 for name in names)
    empty: list[object] = ["-"] * ("-" not in names or names == _INFERENCE_CLASSES or are_numbers)
    empty += [[]] * (hints.problem_type == "single_label_classification")
    for split in filter(None, splits):
        if not (kept := [example for example in split if example.label not in empty]):
            raise UsageError(f"{split[0].where}: no example has a label; each has {split[0].label!r}")
        counts.skipped["without a label"] += len(split) - len(kept)
        split[:] = kept
    if not are_numbers:
        _merge_spellings(list(chain(*splits)), hints.labels, merge, counts)
