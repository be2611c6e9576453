"""What MLM, ELECTRA and no pretraining give on part-of-speech tagging, at equal pretraining time."""

import tempfile
from argparse import Namespace
from statistics import mean
from typing import Any

from transformers import AutoTokenizer

from hf_pcgmlm import PCGBertConfig, PCGBertModel, finetune, pretrain

from .common import Table

SECONDS = 90
RECIPE = {"max_seq_length": 32, "vocab_size": 1000, "mlm_probability": 0.25, "mask_replace_prob": 1.0}
SEEDS, RATES = (1, 2, 3), (5e-4, 2e-3, 4e-3)


def pretrain_for(seconds: float, settings: dict[str, Any]) -> tuple[int, dict[str, Any]]:
    """The schedule needs its length in steps, so the run is repeated until its time is within 5%, or four times."""
    result = pretrain(**settings, max_steps=150, do_eval=False)
    for _ in range(4):
        steps = round(seconds * result["train_steps_per_second"])
        result = pretrain(**settings, max_steps=steps)
        if abs(result["train_runtime"] / seconds - 1) < 0.05:
            break
    return steps, result


def run(options: Namespace) -> Table:
    yield ["pretraining", "steps", "seconds", "held-out", *(f"tagging, rate {rate:g}" for rate in RATES)]
    text = {"train_file": options.data / "wikitext2-valid.txt", "validation_file": options.data / "wikitext2-test.txt"}
    tags = {
        "train_file": options.data / "en_ewt-ud-dev.conllu",
        "validation_file": options.data / "en_ewt-ud-test.conllu",
    }
    quiet = {"save_strategy": "no", "eval_strategy": "no", "overwrite_output_dir": True}
    with tempfile.TemporaryDirectory() as folder:
        for objective in ("mlm", "electra", "none"):
            model = f"{folder}/{objective}"
            if objective == "none":
                PCGBertModel(PCGBertConfig.from_pretrained(f"{folder}/mlm", init_seed=0)).save_pretrained(model)
                AutoTokenizer.from_pretrained(f"{folder}/mlm").save_pretrained(model)
                cells = ["0", "0", ""]
            else:
                settings = {**text, **quiet, "objective": objective, **RECIPE, "output_dir": model}
                steps, result = pretrain_for(SECONDS, settings)
                auc = result.get("eval_discriminator_auc")
                held = (
                    f"ROC AUC {auc:.3f}"
                    if auc
                    else f"{result['eval_blank_loss']:.2f} nats, unigram {result['eval_unigram_loss']:.2f}"
                )
                cells = [f"{steps:,}", f"{result['train_runtime']:.0f}", held]
            tuning = {**tags, **quiet, "output_dir": f"{folder}/tagger", "num_train_epochs": 5}
            for rate in RATES:
                scores = [finetune(model, **tuning, learning_rate=rate, seed=seed)["eval_accuracy"] for seed in SEEDS]
                cells.append(f"{mean(scores):.1%} ({min(scores):.1%} to {max(scores):.1%})")
            yield [objective, *cells]
