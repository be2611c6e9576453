"""Training a WordPiece tokenizer that comes out the same every time."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers import BertTokenizer

SPECIALS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]


def train_wordpiece(texts: Sequence[str], vocab_size: int, lower_case: bool, sentinels: int = 0) -> Any:
    """A `BertTokenizer` of at most `vocab_size` tokens; with `sentinels`, it gets those and T5's end token."""
    extra = ["</s>", *(f"<extra_id_{i}>" for i in range(sentinels))] if sentinels else []
    backend = Tokenizer(models.WordPiece(unk_token="[UNK]"))
    backend.normalizer = normalizers.BertNormalizer(lowercase=lower_case)
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    raw: Counter[str] = Counter()
    for text in texts:
        raw.update(text)
    counts: Counter[str] = Counter()
    for character, count in raw.items():
        for normal in "".join(backend.normalizer.normalize_str(character).split()):
            counts[normal] += count

    # The trainer numbers the "##x" pieces in hash order, and breaks ties by those numbers. So the alphabet is settled
    # here, commonest characters first, and handed over already numbered.
    room = vocab_size - len(SPECIALS) - len(extra)
    letters: list[str] = []
    inner: list[str] = []
    for character in sorted(counts, key=lambda c: (-counts[c], c)):
        joins = len(backend.pre_tokenizer.pre_tokenize_str(backend.normalizer.normalize_str("a" + character))) == 1
        if len(letters) + len(inner) + 1 + joins <= room:
            letters.append(character)
            inner += ["##" + character] * joins
    if not letters:
        raise ValueError(
            f"no token could be learnt: the text has no visible character, or vocab_size {vocab_size} is too small"
        )
    trainer = trainers.WordPieceTrainer(
        vocab_size=vocab_size,
        special_tokens=[*SPECIALS, *extra, *sorted(letters), *sorted(inner)],
        initial_alphabet=letters,
        limit_alphabet=len(letters),
        show_progress=False,
    )
    backend.train_from_iterator(texts, trainer)
    tokenizer = BertTokenizer(vocab=backend.get_vocab(with_added_tokens=False), do_lower_case=lower_case)
    if extra:
        tokenizer.add_special_tokens({"extra_special_tokens": extra})
        tokenizer.eos_token = "</s>"
    return tokenizer
