"""Training a WordPiece tokenizer that comes out the same every time."""

import unicodedata
from collections import Counter
from collections.abc import Sequence

from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers import BertTokenizer, PreTrainedTokenizerBase, PreTrainedTokenizerFast

from ...errors import UsageError
from .vocabulary import WORD_RULE

SPECIALS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]


def sentinel_tokens(count: int) -> list[str]:
    return ["</s>", *(f"<extra_id_{i}>" for i in range(count))] if count else []


def add_sentinels(tokenizer: PreTrainedTokenizerBase, count: int) -> PreTrainedTokenizerBase:
    if count:
        tokenizer.add_special_tokens({"extra_special_tokens": sentinel_tokens(count)})
        tokenizer.eos_token = "</s>"
    return tokenizer


def train_wordpiece(
    texts: Sequence[str],
    vocab_size: int,
    lower_case: bool,
    sentinels: int = 0,
    strip_accents: bool = False,
    word_rule: str | None = None,
    composes: bool = True,
) -> PreTrainedTokenizerBase:
    """Train BERT's tokenizer, of at most `vocab_size` tokens; with `sentinels`, it gets those and T5's end token.

    With `composes`, it applies NFC first. `BertTokenizer` would forget that when it is loaded, so the class is generic.
    """
    texts = [unicodedata.normalize("NFC", text) for text in texts] if composes else texts
    extra = sentinel_tokens(sentinels)
    backend = Tokenizer(models.WordPiece(unk_token="[UNK]"))
    backend.normalizer = normalizers.BertNormalizer(lowercase=lower_case, strip_accents=strip_accents)
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    counts: Counter[str] = Counter()
    for character, count in Counter("".join(texts)).items():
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
        raise UsageError(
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
    settings = {"do_lower_case": lower_case, "strip_accents": strip_accents, WORD_RULE: word_rule}
    tokenizer = BertTokenizer(vocab=backend.get_vocab(with_added_tokens=False), **settings)
    if composes and not strip_accents:
        backend, named = tokenizer.backend_tokenizer, {"model_input_names": tokenizer.model_input_names, **settings}
        backend.normalizer = normalizers.Sequence([normalizers.NFC(), backend.normalizer])
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, **tokenizer.special_tokens_map, **named)
    return add_sentinels(tokenizer, sentinels)
