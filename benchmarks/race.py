"""The time to the validation loss that the last release reaches in `--steps`, and each model's NCBI disease F1.

Today's time is interpolated between two whole runs, in the logarithm of the time. transformers' ModernBERT has our
config and tokenizer, `sparse_prediction`, its own `Trainer`, collator and AdamW, and the release's time.
"""

import math
import tempfile
from argparse import Namespace
from pathlib import Path
from typing import Any

import transformers
from transformers import DataCollatorForLanguageModeling, Trainer, TrainingArguments

from hf_pcgmlm import evaluate_mlm, finetune

from .common import Table, prepared_run, spread
from .release import PRESET, RELEASE, worker

_LONGER, _TIMED_STEPS = 1.25, 10


def baseline(flags: dict[str, Any], seconds: float, folder: str) -> tuple[float, int]:
    """Train transformers' model for about this long, into `folder`. Returns its seconds and its steps."""
    data, config = prepared_run(**PRESET, **flags, output_dir=folder)
    config.sparse_prediction = True
    settings = {"learning_rate": 4e-3, "adam_beta2": 0.98, "weight_decay": 0.1, "per_device_train_batch_size": 32}
    settings |= {"warmup_steps": 0.1, "lr_scheduler_type": "warmup_stable_decay", "save_strategy": "no"}
    settings |= {"bf16": flags["bf16"]}
    collator = DataCollatorForLanguageModeling(data.tokenizer, mlm_probability=0.3)

    def train(steps: int) -> tuple[Trainer, float]:
        transformers.set_seed(0)
        decay = {"num_decay_steps": int(0.6 * steps)}
        args = TrainingArguments(folder, max_steps=steps, lr_scheduler_kwargs=decay, use_cpu=True, **settings)
        model = transformers.AutoModelForMaskedLM.from_config(config)
        trainer = Trainer(model, args, collator, data.train.select_columns("input_ids"))
        return trainer, trainer.train().metrics["train_runtime"]

    train(2)  # a warm-up
    trainer, spent = train(round(_TIMED_STEPS * seconds / train(_TIMED_STEPS)[1]))
    trainer.save_model()
    return spent, trainer.args.max_steps


def ncbi_scores(model: str, data: Path, epochs: float | None, folder: str) -> str:
    files = {"train_file": data / "ncbi-disease-train.tsv", "test_file": data / "ncbi-disease-dev.tsv"}
    options = {**files, "num_train_epochs": epochs, "output_dir": f"{folder}/tagger", "overwrite_output_dir": True}
    return spread([finetune(model, **options, seed=seed)["test_entity_f1"] for seed in range(3)])


def run(options: Namespace) -> Table:
    yield ["text", "code", "steps", "seconds", "validation loss", "NCBI disease F1"]
    folders = tempfile.TemporaryDirectory()
    with folders as root, worker(None, options.threads) as ours, worker(RELEASE, options.threads) as release:
        for text in options.texts:
            test, found = options.data / f"{text}-test.jsonl.gz", []
            flags = {"train_file": options.data / f"{text}-train.jsonl.gz", "validation_file": test, "do_eval": False}
            flags["bf16"] = options.bf16

            def loss(folder: str, test: Path = test) -> float:
                return evaluate_mlm(folder, [test], max_seq_length=128)["eval_loss"]

            runs = ("the release", release, 1), ("today's", ours, 1), ("today's", ours, _LONGER)
            for name, train, share in runs:
                steps, folder = round(share * options.steps), f"{root}/{text}-{len(found)}"
                found.append(
                    (
                        train("pretrain", **PRESET, **flags, max_steps=steps, output_dir=folder)["train_runtime"],
                        loss(folder),
                    )
                )
                scores = ncbi_scores(folder, options.data, options.epochs, root) if text == "biomed" else ""
                yield [text, name, f"{steps:,}", f"{found[-1][0]:.0f}", f"{found[-1][1]:.3f}", scores]
            (limit, target), (short, high), (long, low) = found
            needed = long * math.exp((low - target) / (high - low) * math.log(long / short))
            yield [
                text,
                "today's, interpolated",
                "",
                f"{needed:.0f}: {needed / limit:.2f} of the release's",
                f"{target:.3f}",
                "",
            ]
            seconds, steps = baseline(flags, limit, folder := f"{root}/{text}-transformers")
            yield [text, "transformers", f"{steps:,}", f"{seconds:.0f}", f"{loss(folder):.3f}", ""]
