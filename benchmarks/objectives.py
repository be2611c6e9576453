"""What MLM, ELECTRA and no pretraining give on part-of-speech tagging, at equal pretraining time."""

import tempfile
from argparse import Namespace
from statistics import mean

from transformers import AutoTokenizer

from hf_pcgmlm import PCGBertConfig, PCGBertModel, finetune, pretrain

from .common import Table

SECONDS = 90
RECIPE = {"max_seq_length": 32, "vocab_size": 1000, "mlm_probability": 0.25, "mask_replace_prob": 1.0}
SEEDS = (1, 2, 3)


def run(options: Namespace) -> Table:
    yield ["pretraining", "steps", "seconds", "held-out", "tagging accuracy (lowest to highest)"]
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
                steps = round(SECONDS * pretrain(**settings, max_steps=150, do_eval=False)["train_steps_per_second"])
                result = pretrain(**settings, max_steps=steps)
                auc = result.get("eval_discriminator_auc")
                held = (
                    f"ROC AUC {auc:.3f}"
                    if auc
                    else f"{result['eval_blank_loss']:.2f} nats, unigram {result['eval_unigram_loss']:.2f}"
                )
                cells = [f"{steps:,}", f"{result['train_runtime']:.0f}", held]
            tuning = {**tags, **quiet, "output_dir": f"{folder}/tagger", "learning_rate": 2e-3, "num_train_epochs": 5}
            scores = [finetune(model, **tuning, seed=seed)["eval_accuracy"] for seed in SEEDS]
            yield [objective, *cells, f"{mean(scores):.1%} ({min(scores):.1%} to {max(scores):.1%})"]
