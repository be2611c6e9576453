"""Google's smallest BERT adapted to PubMed abstracts: what it gains, what it forgets, and what a tagger makes of it."""

import tempfile
from argparse import Namespace

from hf_pcgmlm import evaluate_mlm, finetune, pretrain

from .common import GOOGLE, QUIET, Table, spread

SETTINGS = {"num_train_epochs": 5, "learning_rate": 3e-4, "per_device_train_batch_size": 32, **QUIET}


def run(options: Namespace) -> Table:
    yield ["model", "PubMed, change", "Wikipedia, change", "NCBI disease, entity F1"]
    domain, general, held = (
        options.data / name for name in ("pubmed-train.jsonl", "wikipedia-train.jsonl.gz", "pubmed-test.jsonl")
    )
    alone, replay = {"train_file": domain}, {"train_file": [domain, general], "train_weights": [0.8, 0.2]}
    tags = {
        "train_file": options.data / "ncbi-disease-train.tsv",
        "validation_file": options.data / "ncbi-disease-dev.tsv",
    }
    words = {"add_tokens": 500}
    ways = {
        "as published": None,
        "adapted": alone,
        "with replay": replay,
        "with words": alone | words,
        "with both": replay | words,
    }
    with tempfile.TemporaryDirectory() as folder:
        for name, way in ways.items():
            model, changes = f"{folder}/model" if way else GOOGLE, []
            if way:
                text = {**way, "text_column": "text", "validation_file": held, "do_eval": False}
                pretrain(model_name_or_path=GOOGLE, **text, **SETTINGS, output_dir=model)
            for file in (held, options.data / "wikipedia-test.jsonl.gz"):
                found = evaluate_mlm(model, file, baseline=GOOGLE, max_seq_length=128, text_column="text")["comparison"]
                form = "{difference:+.3f} ± {0:.3f} {unit}" if way else "{model:.3f} {unit}"
                changes.append(form.format(found["high"] - found["difference"], **found))
            tuning = {**tags, **QUIET, "num_train_epochs": 1, "output_dir": f"{folder}/tagger"}
            yield [name, *changes, spread([finetune(model, **tuning, seed=s)["eval_entity_f1"] for s in (1, 2, 3)])]
