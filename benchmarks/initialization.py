"""`--init neighbours` beside `--init normal`, at equal steps and each at its default learning rate."""

import json
import tempfile
from argparse import Namespace
from pathlib import Path
from typing import Any

from hf_pcgmlm import pretrain

from .common import BERT_WITH_ADAMW, QUIET, Table, fine_tuned, spread, wikipedia

INITS = ("neighbours", "normal")


def _german(data: Path, folder: str) -> dict[str, Any]:
    articles = json.loads((data / "xquad.de.json").read_bytes())["data"]
    path = Path(folder, "german.json")
    path.write_text(json.dumps([paragraph["context"] for article in articles for paragraph in article["paragraphs"]]))
    return {"train_file": path, "validation_split_percentage": 10, "vocab_size": 1000}


def _lines(data: Path, folder: str) -> dict[str, Any]:
    files = {"train_file": data / "wikitext2-valid.txt", "validation_file": data / "wikitext2-test.txt"}
    return {**files, "line_by_line": True}


CASES: dict[str, tuple[int, int, dict[str, Any]]] = {  # steps, batch size, and what else differs from the defaults
    "the default": (1000, 32, {}),
    "`mini`": (400, 8, {"size": "mini"}),
    "`small`": (300, 8, {"size": "small"}),
    "sequence length 32": (2000, 32, {"max_seq_length": 32}),
    "sequence length 512": (400, 8, {"max_seq_length": 512}),
    "`--line_by_line`": (500, 32, {"text": _lines}),
    "German": (500, 8, {"text": _german}),
    "ELECTRA": (1000, 32, {"objective": "electra"}),
}


def trained(data: Path, case: str, init: str, folder: str, seed: int = 1) -> str:
    steps, batch_size, settings = CASES[case]
    settings = {**settings, "max_steps": steps, "per_device_train_batch_size": batch_size, "init": init, "seed": seed}
    text = settings.pop("text")(data, folder) if "text" in settings else wikipedia(data)
    result = pretrain(**text, **settings, **BERT_WITH_ADAMW, **QUIET, output_dir=f"{folder}/{init}")
    auc = f", ROC AUC {result['eval_discriminator_auc']:.3f}" if "eval_discriminator_auc" in result else ""
    return f"{result['eval_unigram_loss'] - result['eval_blank_loss']:.2f}{auc}"


def run(options: Namespace) -> Table:
    yield ["nats below unigram", "steps", "batch size", *INITS]
    with tempfile.TemporaryDirectory() as folder:
        for case, (steps, batch_size, _) in CASES.items():
            yield [case, f"{steps:,}", str(batch_size), *(trained(options.data, case, init, folder) for init in INITS)]
            if case == "the default":
                for task, rate in (("EWT", 1e-3), ("SST-2", 1e-3), ("SST-2", 3e-4)):
                    scores = map(spread, fine_tuned(options.data, [f"{folder}/{init}" for init in INITS], task, rate))
                    yield [f"then {task} at {rate:g}, accuracy", "", "", *scores]
                others = (trained(options.data, case, INITS[0], folder, seed) for seed in (2, 3))
                yield ["two more seeds", f"{steps:,}", str(batch_size), " and ".join(others), ""]
