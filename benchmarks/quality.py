"""Three seeds of pretraining and fine-tuning on the kernels, beside the last release's torch operations in float32.

With `--bf16`, the kernels also run in bfloat16. Set PCGMLM_EMULATE_BFLOAT16=1 on a processor that lacks it.
"""

import tempfile
from argparse import Namespace
from statistics import mean

from .common import Table, spread
from .release import PRESET, RELEASE, worker


def run(options: Namespace) -> Table:
    yield ["operations", "validation loss", "NCBI disease F1"]
    text = {"train_file": options.data / "biomed-test.jsonl.gz", "max_steps": options.steps}
    labels = {"train_file": options.data / "ncbi-disease-train.tsv", "test_file": options.data / "ncbi-disease-dev.tsv"}
    labels |= {"num_train_epochs": options.epochs, "validation_split_percentage": 0, "overwrite_output_dir": True}
    rows = [("torch's, in float32", RELEASE, False), ("the kernels, in float32", None, False)]
    for title, commit, bf16 in rows + [("the kernels, in bfloat16", None, True)] * options.bf16:
        losses, scores = [], []
        with tempfile.TemporaryDirectory() as root, worker(commit, options.threads) as call:
            for seed in range(3):
                run = {"seed": seed, "bf16": bf16}
                losses.append(call("pretrain", **PRESET, **text, **run, output_dir=f"{root}/base")["eval_loss"])
                scores.append(
                    call("finetune", model=f"{root}/base", **labels, **run, output_dir=f"{root}/tagger")[
                        "test_entity_f1"
                    ]
                )
        yield [title, f"{mean(losses):.3f} ({min(losses):.3f} to {max(losses):.3f})", spread(scores)]
