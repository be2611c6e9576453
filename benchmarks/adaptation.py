"""Google's smallest BERT adapted to PubMed abstracts: what it gains, what it forgets, and what a tagger makes of it."""

import tempfile
from argparse import Namespace

from hf_pcgmlm import evaluate_mlm, pretrain

from .common import GOOGLE, QUIET, Table, compared, spread

SETTINGS = {"num_train_epochs": 5, "learning_rate": 3e-4, "per_device_train_batch_size": 32, **QUIET}
SETTINGS |= {"mlm_probability": 0.15, "warmup_steps": 0.1, "lr_scheduler_type": "linear", "dropout": 0.1}


def run(options: Namespace) -> Table:
    yield ["model", "PubMed, change", "Wikipedia, change", "NCBI disease, entity F1", "difference (95%)"]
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
        models, lines = [], []
        for name, way in ways.items():
            model, changes = f"{folder}/{name}" if way else GOOGLE, []
            if way:
                text = {**way, "text_column": "text", "validation_file": held, "do_eval": False}
                pretrain(model_name_or_path=GOOGLE, **text, **SETTINGS, output_dir=model)
            for file in (held, options.data / "wikipedia-test.jsonl.gz"):
                found = evaluate_mlm(model, file, baseline=GOOGLE, max_seq_length=128, text_column="text")["comparison"]
                form = "{difference:+.3f} ± {0:.3f} {unit}" if way else "{model:.3f} {unit}"
                changes.append(form.format(found["high"] - found["difference"], **found))
            models.append(model)
            lines.append([name, *changes])
        for line, result in zip(lines, compared(models, **tags, num_train_epochs=1), strict=True):
            gain = result["difference"]
            points = (
                "{:+.1f} ({:+.1f} to {:+.1f})".format(*(100 * x for x in (gain["mean"], *gain["interval"])))
                if gain
                else ""
            )
            yield [*line, spread(result["scores"]), points]
