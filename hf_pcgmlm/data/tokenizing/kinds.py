"""Training each type of tokenizer on a sample. docs/tokenizers.md says what each does to a text."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import BertTokenizer, PreTrainedTokenizerBase, PreTrainedTokenizerFast

from ...errors import UsageError
from .vocabulary import WORD_RULE

_LONGEST_WORD = 100  # characters; WordPiece turns a longer word into the unknown token
# A word with its marks and the space before it. The limits keep training quick on text without spaces.
_BYTE_WORDS = Regex(r" ?[\p{L}\p{M}]{1,48}| ?\p{N}{1,3}| ?[^\s\p{L}\p{M}\p{N}]{1,16}|\s+(?!\S)|\s+")
_UNIGRAM_WORDS = Regex(r"▁?[\p{L}\p{M}]{1,48}|▁?\p{N}{1,3}|▁?[^▁]|▁")


@dataclass(frozen=True)
class TokenizerSpec:
    vocab_size: int
    kind: str = "wordpiece"
    lower_case: bool = True
    strip_accents: bool = False
    kmer_size: int | None = None
    sentinels: int = 0
    word_rule: str | None = "letters"  # see WORD_RULE; None for BERT's own rule
    composes: bool = True  # whether WordPiece applies NFC

    @property
    def specials(self) -> list[str]:
        return [*SPECIALS, *sentinel_tokens(self.sentinels)]


def share_in_long_runs(texts: Sequence[str]) -> float:
    """The share of the characters that stand in runs without whitespace that are too long for a word."""
    runs = [len(run) for text in texts for run in text.split()]
    return sum(size for size in runs if size > _LONGEST_WORD) / max(1, sum(runs))


def _are_biosequences(texts: Sequence[str]) -> bool:
    """Whether the documents look like DNA or proteins: long runs of ASCII letters."""
    some = [text[:2000] for text in texts[:: max(1, len(texts) // 200)]]
    runs = [run for text in some for run in text.split()]
    return sum(map(len, runs)) > 30 * len(runs) and all(run.isascii() and run.isalpha() for run in runs[::10])


def suitable_kind(texts: Sequence[str], vocab_size: int) -> str:
    letters = Counter("".join(texts).upper())
    if _are_biosequences(texts):
        return "kmer" if sum(letters[base] for base in "ACGTUN") > 0.9 * letters.total() else "char"
    return "bpe" if share_in_long_runs(texts) > 0.002 or 4 * len(letters) > vocab_size else "wordpiece"


def _backend(model: models.Model, spec: TokenizerSpec, keep_spaces: bool = False) -> Tokenizer:
    backend = Tokenizer(model)
    steps = [normalizers.NFD(), normalizers.Replace(Regex(r"\p{Mn}"), "")] if spec.strip_accents else []
    steps += [normalizers.Lowercase()] if spec.lower_case else []
    steps += [] if keep_spaces else [normalizers.Replace(Regex(r"\s+"), " ")]
    backend.normalizer = normalizers.Sequence([*steps, normalizers.NFC()])
    return backend


def _normalized(texts: Sequence[str], spec: TokenizerSpec) -> list[str]:
    return list(map(_backend(models.BPE(), spec).normalizer.normalize_str, texts))


def _vocabulary(spec: TokenizerSpec, *counts: Counter[str]) -> dict[str, int]:
    """A vocabulary of the special tokens, then the most frequent tokens of each counter in turn, while they fit."""
    tokens = [*spec.specials, *(token for count in counts for token in sorted(count, key=lambda t: (-count[t], t)))]
    return {token: i for i, token in enumerate(list(dict.fromkeys(tokens))[: spec.vocab_size])}


def _bpe(texts: Sequence[str], spec: TokenizerSpec) -> Tokenizer:
    if spec.vocab_size < (least := 256 + len(spec.specials)):
        raise UsageError(f"bpe has a token for each byte, so vocab_size must be at least {least}")
    backend, in_bytes = _backend(models.BPE(), spec, keep_spaces=True), pre_tokenizers.ByteLevel(False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(_BYTE_WORDS, "isolated"), in_bytes])
    backend.decoder = decoders.ByteLevel()
    settings = {"special_tokens": spec.specials, "initial_alphabet": in_bytes.alphabet(), "show_progress": False}
    backend.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=spec.vocab_size, **settings))
    return backend


def _unigram(texts: Sequence[str], spec: TokenizerSpec) -> Tokenizer:
    backend, metaspace = _backend(models.Unigram(), spec), pre_tokenizers.Metaspace()
    backend.pre_tokenizer = pre_tokenizers.Sequence([metaspace, pre_tokenizers.Split(_UNIGRAM_WORDS, "isolated")])
    backend.decoder = decoders.Metaspace()
    if spec.vocab_size <= (least := len(set("".join(_normalized(texts, spec)))) + len(spec.specials)):
        raise UsageError(f"unigram has a token for each character, so vocab_size must be above {least} for this text")
    settings = {"special_tokens": spec.specials, "unk_token": "[UNK]", "show_progress": False}
    backend.train_from_iterator(texts, trainers.UnigramTrainer(vocab_size=spec.vocab_size, **settings))
    # The trainer adds up in hash order, and scores the rarest characters 0.0001 apart in that order too.
    pieces = [pair for pair in json.loads(backend.to_str())["model"]["vocab"] if pair[0] not in spec.specials]
    floor = min(score for _, score in pieces) + 1e-4 * sum(len(piece) == 1 for piece, _ in pieces)
    pieces = sorted(((piece, round(max(score, floor), 3)) for piece, score in pieces), key=lambda p: (-p[1], p[0]))
    backend.model = models.Unigram([(token, 0.0) for token in spec.specials] + pieces, SPECIALS.index("[UNK]"))
    return backend


def _characters(texts: Sequence[str], spec: TokenizerSpec) -> Tokenizer:
    letters = Counter("".join(_normalized(texts, spec)).replace(" ", "▁") + "▁")
    backend = _backend(models.BPE(_vocabulary(spec, letters), [], unk_token="[UNK]"), spec)
    scheme = "never" if _are_biosequences(texts) else "always"
    backend.pre_tokenizer, backend.decoder = (k.Metaspace(prepend_scheme=scheme) for k in (pre_tokenizers, decoders))
    return backend


def _kmers(texts: Sequence[str], spec: TokenizerSpec) -> Tokenizer:
    """Runs of k letters that do not overlap. One that is not in the vocabulary falls apart into shorter ones."""
    normal = _normalized(texts, spec)
    letters = Counter("".join(normal).replace(" ", ""))
    usual = max(2, sum(count > letters.total() / 100 for count in letters.values()))
    size = spec.kmer_size or max(k for k in range(1, 13) if k == 1 or usual**k <= spec.vocab_size / 2)
    kmers = Counter(kmer for text in normal for kmer in re.findall(f"[^ ]{{1,{size}}}", text))
    model = models.WordPiece(_vocabulary(spec, letters, kmers), unk_token="[UNK]", continuing_subword_prefix="")
    backend, runs = _backend(model, spec), pre_tokenizers.Split(Regex(f".{{1,{size}}}"), "isolated")
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), runs])
    backend.decoder = decoders.Fuse()
    return backend


_TRAINERS = {"bpe": _bpe, "unigram": _unigram, "char": _characters, "kmer": _kmers}


def train_tokenizer(texts: Sequence[str], spec: TokenizerSpec) -> PreTrainedTokenizerBase:
    """Train a tokenizer of at most `vocab_size` tokens, starting with BERT's five special tokens."""
    if spec.kind not in _TRAINERS:
        return train_wordpiece(
            texts, spec.vocab_size, spec.lower_case, spec.sentinels, spec.strip_accents, spec.word_rule, spec.composes
        )
    backend, (pad, unknown, first, last, mask) = _TRAINERS[spec.kind](texts, spec), SPECIALS
    backend.post_processor = processors.TemplateProcessing(
        f"{first} $A {last}", f"{first} $A {last} $B:1 {last}:1", [(t, SPECIALS.index(t)) for t in (first, last)]
    )
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token=pad,
        unk_token=unknown,
        cls_token=first,
        sep_token=last,
        mask_token=AddedToken(mask, lstrip=spec.kind != "char", special=True, normalized=False),  # absorbs a space
        model_input_names=["input_ids", "token_type_ids", "attention_mask"],
        clean_up_tokenization_spaces=False,
        **({WORD_RULE: "tokens"} if spec.kind == "kmer" or _are_biosequences(texts) else {}),
    )
    return add_sentinels(tokenizer, spec.sentinels)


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
            inner += ["##" + character] if joins else []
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
