"""What MLM, ELECTRA and no pretraining give on part-of-speech tagging, at equal pretraining time."""

import tempfile
import time
from argparse import Namespace
from statistics import mean
from typing import Any

from transformers import AutoTokenizer, TrainerCallback

from hf_pcgmlm import PCGBertConfig, PCGBertModel, finetune

from .common import BERT_WITH_ADAMW, Table, pretraining_setup

SECONDS, DECAY_SHARE = 120, 0.3
SEEDS, RATES = (1, 2, 3), (2e-3, 4e-3)


class Clock(TrainerCallback):
    """`pcgmlm train`'s schedule by the second instead of the step, so that every objective gets the same time."""

    def on_train_begin(self, *_: Any, **kwargs: Any) -> None:
        self.start, self.seconds = time.perf_counter(), 0.0

    def on_step_begin(self, args: Any, *_: Any, optimizer: Any, **kwargs: Any) -> None:
        share = self.seconds / SECONDS
        for group in optimizer.param_groups:
            group["lr"] = args.learning_rate * min(share / args.warmup_steps, 1, (1 - share) / DECAY_SHARE)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.seconds = time.perf_counter() - self.start
        control.should_training_stop = self.seconds >= SECONDS


def pretrain_by_the_clock(settings: dict[str, Any]) -> list[str]:
    by_the_clock = {"max_steps": 10**6, "lr_scheduler_type": "constant", "decay_share": None, "dropout": 0.0}
    _, build_trainer = pretraining_setup(**settings | BERT_WITH_ADAMW | by_the_clock)
    trainer = build_trainer()
    trainer.add_callback(clock := Clock())
    trainer.train()
    trainer.save_model()
    result = trainer.evaluate()
    validation = f"{result['eval_blank_loss']:.2f} nats, unigram {result['eval_unigram_loss']:.2f}"
    if "eval_discriminator_auc" in result:
        validation = f"ROC AUC {result['eval_discriminator_auc']:.3f}"
    return [f"{trainer.state.global_step:,}", f"{clock.seconds:.0f}", validation]


def run(options: Namespace) -> Table:
    yield ["pretraining", "steps", "seconds", "validation", *(f"tagging, learning rate {rate:g}" for rate in RATES)]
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
                cells = pretrain_by_the_clock(
                    {
                        **text,
                        **quiet,
                        "max_seq_length": 32,
                        "init": "normal",
                        "objective": objective,
                        "output_dir": model,
                    }
                )
            tuning = {**tags, **quiet, "output_dir": f"{folder}/tagger", "num_train_epochs": 5}
            for rate in RATES:
                scores = [finetune(model, **tuning, learning_rate=rate, seed=seed)["eval_accuracy"] for seed in SEEDS]
                cells.append(f"{mean(scores):.1%} ({min(scores):.1%} to {max(scores):.1%})")
            yield [objective, *cells]
