"""Learning a tagger's word rules from the way in which its training data was split."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from pcgmlm_runtime.words import CHARACTER, STARTS_WITH_LETTER, UNIT, WordSplitter, infix_pattern


def learn_splitter(sentences: Iterable[Sequence[str]]) -> WordSplitter:
    """Return the splitter that comes closest to the way in which these sentences were split."""
    outcomes: defaultdict[str, Counter[str]] = defaultdict(Counter)
    seen: set[str] = set()
    for words in sentences:
        seen.update(words)
        units = [(index, unit) for index, word in enumerate(words) for unit in UNIT.findall(word)]
        for left, middle, right in zip(units, units[1:], units[2:], strict=False):
            if pattern := infix_pattern(left[1], middle[1], right[1]):
                before, after = (" " * (middle[0] != other[0]) for other in (left, right))
                outcomes[pattern][pattern[0] + before + pattern[1:-1] + after + pattern[-1]] += 1
    if all(len(CHARACTER.findall(word)) < 2 for word in seen) and any(map(STARTS_WITH_LETTER.match, seen)):
        return WordSplitter(characters=True)
    usual = {pattern: found.most_common(1)[0][0] for pattern, found in sorted(outcomes.items())}
    return WordSplitter(infixes={pattern: split for pattern, split in usual.items() if split.count(" ") < 2})
