"""Tiny random checkpoints of ten encoder families, each with its real kind of tokenizer. It uses only transformers."""

import json
import random
import string
from functools import cache
from pathlib import Path

import torch
import transformers
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers
from tokenizers.decoders import ByteLevel

NAMES, PLACES = ["Anna", "Boris", "Clara"], ["Oslo", "Lima", "Paris"]
SENTENCES = [f"{name} moved to {place}!" for name in NAMES for place in PLACES]
SENTENCES += [f"In {place}, we met {name}." for name in NAMES for place in PLACES]
RESIDUES = "LAGVSERTIDPKQNFYMHWC"
_CHARACTERS = string.ascii_letters + string.digits + ".,!?-"
_WORDS = ["moved", "to", "we", "met", "one", "two", "three"]  # the names and places take several pieces
_BERT = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
_ROBERTA = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]


def proteins(count=40):
    rng = random.Random(0)
    return ["M" + "".join(rng.choices(RESIDUES, k=rng.randint(8, 20))) for _ in range(count)]


def _wordpiece(specials):
    tokens = [*specials, *_CHARACTERS, *(f"##{c}" for c in _CHARACTERS), *_WORDS]
    return {token: i for i, token in enumerate(tokens)}


def _unigram(specials):
    pieces = [
        *((c, -9.0) for c in "▁" + _CHARACTERS + "我住在北京上海很大"),
        *((f"▁{c}", -8.0) for c in string.ascii_letters),
    ]
    pieces += [(piece, -3.0) for piece in ("住在", "北京", "上海")]
    return [*((token, 0.0) for token in specials), *pieces, *((f"▁{word}", -3.0) for word in _WORDS)]


def _byte_level(specials):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=specials, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator([" " + " ".join([*_WORDS, *NAMES, *PLACES])], trainer)
    return backend


def _roberta_tokenizer():
    model = json.loads(_byte_level(_ROBERTA).to_str())["model"]
    mask = AddedToken("<mask>", lstrip=True, special=True)
    return transformers.RobertaTokenizer(model["vocab"], list(map(tuple, model["merges"])), mask_token=mask)


def _modernbert_tokenizer():
    backend = _byte_level(_BERT)
    backend.normalizer = normalizers.NFC()
    backend.post_processor = processors.TemplateProcessing(
        "[CLS] $A [SEP]", "[CLS] $A [SEP] $B [SEP]", [("[CLS]", 2), ("[SEP]", 3)]
    )
    roles = dict(zip(("pad_token", "unk_token", "cls_token", "sep_token"), _BERT, strict=False))
    mask = AddedToken("[MASK]", lstrip=True, special=True)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, mask_token=mask, model_input_names=["input_ids", "attention_mask"], **roles
    )


def esm_tokenizer(folder):
    Path(folder).mkdir(parents=True, exist_ok=True)
    tokens = ["<cls>", "<pad>", "<eos>", "<unk>", *RESIDUES, *"XBUZO.-", "<null_1>", "<mask>"]
    Path(folder, "vocab.txt").write_text("\n".join(tokens))
    return transformers.EsmTokenizer(Path(folder, "vocab.txt"))


_TOKENIZERS = {
    "bert": lambda: transformers.BertTokenizer(_wordpiece(_BERT)),
    "roberta": _roberta_tokenizer,
    "xlm-roberta": lambda: transformers.XLMRobertaTokenizer(_unigram(_ROBERTA)),
    "distilbert": lambda: transformers.DistilBertTokenizer(vocab=_wordpiece(_BERT)),
    "modernbert": _modernbert_tokenizer,
    "deberta-v2": lambda: transformers.DebertaV2Tokenizer(_unigram(["[PAD]", "[CLS]", "[SEP]", "[UNK]", "[MASK]"])),
    "electra": lambda: transformers.BertTokenizer(_wordpiece(_BERT)),
    "albert": lambda: transformers.AlbertTokenizer(_unigram(["<pad>", "<unk>", "[CLS]", "[SEP]", "[MASK]"])),
    "mpnet": lambda: transformers.MPNetTokenizer(_wordpiece([*_ROBERTA, "[UNK]"])),
}
FAMILIES = [*_TOKENIZERS, "esm"]
_SHAPE = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
_SHAPE |= {"max_position_embeddings": 66}
_NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
_SETTINGS = {  # what sets each family's public checkpoints apart
    "distilbert": {"hidden_dim": 32, "dropout": 0.0, "attention_dropout": 0.0},
    "modernbert": {"num_hidden_layers": 2, "bos_token_id": 2, "cls_token_id": 2, "eos_token_id": 3, "sep_token_id": 3},
    "roberta": {"type_vocab_size": 1},
    "xlm-roberta": {"type_vocab_size": 1},
    "deberta-v2": {
        "relative_attention": True,
        "position_biased_input": False,
        "pos_att_type": ["p2c", "c2p"],
        "position_buckets": 16,
        "pooler_hidden_size": 32,
    },
    "electra": {"embedding_size": 16},
    "albert": {"embedding_size": 16},
    "esm": {"position_embedding_type": "rotary", "token_dropout": True, "mask_token_id": 32},
}


@cache
def _tokenizer(family):
    return _TOKENIZERS[family]()


def save_family(family, folder, model_class=transformers.AutoModelForMaskedLM, spare_ids=0, **settings):
    """Write a checkpoint in which no tensor is 0 or 1 throughout. Returns the folder."""
    tokenizer = esm_tokenizer(folder) if family == "esm" else _tokenizer(family)
    dropout = {} if family in ("distilbert", "modernbert") else _NO_DROPOUT
    values = {**_SHAPE, **dropout, **_SETTINGS.get(family, {}), **settings}
    size = len(tokenizer) + spare_ids
    config = transformers.AutoConfig.for_model(family, vocab_size=size, pad_token_id=tokenizer.pad_token_id, **values)
    torch.manual_seed(0)
    model = model_class.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return Path(folder)
