"""`--add_tokens`: more words for the vocabulary of a pretrained model."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from ...data.corpus.prepare import SAMPLE_CHARS, CorpusSpec
from ...data.reading.lines import read_lines
from ...data.reading.sources import Part
from ...data.tokenizing.coverage import Sampler
from ...data.tokenizing.domain_words import AddedWords, add_whole_words, pieces_of, saving_most
from ...data.tokenizing.vocabulary import spellings
from ...errors import UsageError
from ...model.io.loading import has_tokenizer, load_tokenizer


def _listed_words(path: Path) -> Iterator[str]:
    """A word or a phrase on each line. A frequency list's count, after a tab, is not part of the word."""
    for number, line in read_lines(path, None):
        word, _, count = map(str.strip, line.strip().partition("\t"))
        if count and not count.isdecimal():
            raise UsageError(f"{path}, line {number}: only a count may follow a tab; list one word per line")
        if word:
            yield word


def add_words(
    tokenizer: PreTrainedTokenizerBase, wanted: str, parts: Sequence[Part], reading: CorpusSpec
) -> tuple[PreTrainedTokenizerBase, AddedWords]:
    """`wanted` is how many words to learn from the text, or a file that lists them."""
    if not wanted.isdecimal():
        return add_whole_words(tokenizer, list(_listed_words(Path(wanted))))
    sampler = Sampler(sum(map(len, reading.surveyed(parts))), SAMPLE_CHARS)
    if not all(isinstance(text, str) for text in sampler.watch(reading.surveyed(parts))):
        raise UsageError("the data holds token ids, so add_tokens has no words to learn")
    return add_whole_words(tokenizer, saving_most(tokenizer, sampler.texts, int(wanted)))


def new_words(
    source: str, tokenizer: PreTrainedTokenizerBase, hub: dict[str, str | None]
) -> tuple[int, list[list[int]]]:
    """Where `tokenizer` extends the model's own: its first new id, and the old pieces of each new token."""
    own = load_tokenizer(source, hub) if has_tokenizer(source) else tokenizer
    if len(tokenizer) <= len(own) or not own.get_vocab().items() <= tokenizer.get_vocab().items():
        return len(tokenizer), []
    return len(own), pieces_of(own, spellings(tokenizer, len(own)))
