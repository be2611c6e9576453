"""Quality on long texts, for each of `--models`: as a masked LM, a tagger and a classifier."""

import gzip
import json
import random
import tempfile
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from itertools import product
from typing import Any

import torch
import transformers

from hf_pcgmlm import evaluate_classifier, finetune

from .common import LABELLED, Table, lines
from .common import tokenizer as tokenizer_of

LENGTHS, DISTANCE = (128, 512, 2048, 8192), 1000
VERDICTS = {"granted": "The committee granted the request.", "refused": "The committee refused the request."}


def stream(options: Namespace, tokenizer: Any) -> torch.Tensor:
    with gzip.open(options.data / "biomed-test.jsonl.gz", "rt", encoding="utf-8") as file:
        texts = [json.loads(line)["text"] for line in file]
    return torch.tensor([i for ids in tokenizer(texts, add_special_tokens=False)["input_ids"] for i in ids])


def framed(ids: torch.Tensor, tokenizer: Any) -> torch.Tensor:
    return torch.cat([torch.tensor([tokenizer.cls_token_id]), ids, torch.tensor([tokenizer.sep_token_id])])[None]


@torch.no_grad()
def losses(options: Namespace, name: str) -> Iterator[list[str]]:
    """In plain transformers, on the same masked tokens at each length that the model declares."""
    model, tokenizer = transformers.AutoModelForMaskedLM.from_pretrained(name), tokenizer_of(name)
    ids = stream(options, tokenizer)[: 8 * 8190]
    masked = torch.rand(len(ids), generator=torch.Generator().manual_seed(0)) < 0.15
    for length in (length for length in LENGTHS if length <= model.config.max_position_embeddings):
        total = 0.0
        for part, where in zip(ids.split(length - 2), masked.split(length - 2), strict=True):
            logits = model(framed(part.masked_fill(where, tokenizer.mask_token_id), tokenizer)).logits[0, 1:-1]
            total += torch.nn.functional.cross_entropy(logits[where], part[where], reduction="sum").item()
        yield [f"loss at {length:,} tokens", f"{total / masked.sum():.3f}"]


@torch.no_grad()
def reach(options: Namespace, name: str) -> Iterator[list[str]]:
    """A rare token is masked, and its last 15 tokens of context are copied 1,000 tokens earlier, with it or without."""
    model, tokenizer = transformers.AutoModelForMaskedLM.from_pretrained(name), tokenizer_of(name)
    ids = stream(options, tokenizer)
    counts = Counter(ids.tolist())
    rare = [at for at in range(DISTANCE + 100, len(ids) - 64) if counts[int(ids[at])] == 1][::4][:200]
    for is_copied in (False, True):
        found, loss = 0, 0.0
        for at in rare:
            part, place = ids[at - DISTANCE - 100 : at + 64].clone(), DISTANCE + 100
            if is_copied:
                part[85:101] = part[place - 15 : place + 1]
            part[place] = tokenizer.mask_token_id
            scores = model(framed(part, tokenizer)).logits[0, place + 1].log_softmax(-1)
            found, loss = found + int(scores.argmax() == ids[at]), loss - scores[ids[at]].item()
        what = f"rare tokens {'that occurred 1,000 tokens earlier' if is_copied else 'that did not occur before'}"
        yield [what, f"{found} of {len(rare)} recovered, loss {loss / len(rare):.2f}"]


def tagging(options: Namespace, name: str) -> Iterator[list[str]]:
    """NCBI disease's development set as sentences, and joined into documents of about 2,000 tokens."""
    train, test = (options.data / file for file in LABELLED["NCBI"])
    documents: list[dict[str, list[str]]] = []
    for block in test.read_text(encoding="utf-8").strip().split("\n\n"):
        documents += [{"tokens": [], "tags": []}] * (not documents or len(documents[-1]["tags"]) > 1550)
        for word, tag in map(str.split, block.splitlines()):
            documents[-1]["tokens"].append(word)
            documents[-1]["tags"].append(tag)
    with tempfile.TemporaryDirectory() as folder:
        finetune(name, train_file=train, output_dir=folder, num_train_epochs=options.epochs)
        for what, data in {"sentences": test, "documents": documents}.items():
            yield [f"entity F1 on {what}", f"{100 * evaluate_classifier(folder, data)['eval_entity_f1']:.1f}"]


def needle(options: Namespace, name: str) -> Iterator[list[str]]:
    """Documents of about 3,000 tokens, whose label one sentence at a random place decides."""
    tokenizer, rng = tokenizer_of(name), random.Random(0)
    sentences = [line[2:] for line in lines(options.data / "sst2-train.txt")]
    count = round(3000 * len(sentences) / sum(map(len, tokenizer(sentences, add_special_tokens=False)["input_ids"])))

    def document(label: str) -> dict[str, str]:
        chosen = rng.sample(sentences, count)
        chosen.insert(rng.randrange(count + 1), VERDICTS[label])
        return {"text": " ".join(chosen), "label": label}

    train, test = ([document(label) for _, label in product(range(size // 2), VERDICTS)] for size in (200, 100))
    with tempfile.TemporaryDirectory() as folder:
        result = finetune(name, train_dataset=train, test_dataset=test, output_dir=folder)
    yield ["accuracy on documents of 3,000 tokens", f"{100 * result['test_accuracy']:.0f}%"]


PARTS = {part.__name__: part for part in (losses, reach, tagging, needle)}


def run(options: Namespace) -> Table:
    yield ["model", "measure", "result"]
    for name, part in product(options.models, options.parts or PARTS):
        yield from ([name, *row] for row in PARTS[part](options, name))
