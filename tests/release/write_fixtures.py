"""Have a released version write what later ones must go on opening: `write_fixtures.py FOLDER`.

Run it with that version first on `PYTHONPATH`. What it wrote for a release is never written again.
"""

import json
import os
import pickle
import random
import shutil
import signal
import sys
from contextlib import suppress
from pathlib import Path
from unittest import mock

import torch
import transformers

import hf_pcgmlm
from hf_pcgmlm.cli.main import main

WHO = ["Zoë", "José", "the naïve élève", "Müller", "a señora", "Jean-Luc"]
DOES = ["orders", "prefers", "forgets", "sautés", "serves"]
WHAT = ["crème brûlée", "a piñata", "café crème", "Käsespätzle", "phở bò", "jalapeños", "smörgåsbord"]
PROBE = "Zoë prefers [MASK] brûlée, and Müller sautés jalapeños."
SHAPE = "hidden_size=16,num_attention_heads=2,intermediate_size=16"
TRAIN = ["train", "--config_overrides", SHAPE, "--bf16", "false"]
SHORT = ["--max_steps", "20", "--save_steps", "10"]
RUNS = {
    "mlm": [*TRAIN, "--train_file", "text.txt", "--save_as", "stock", *SHORT],
    "adapted": ["train", "--train_file", "text.txt", "--model_name_or_path", "mlm", *SHORT],
    "budget": [*TRAIN, "--train_file", "text.txt", "--budget", "2m", "--save_steps", "100"],
    "streamed": [*TRAIN, "--train_file", "text.txt", "more.txt", "--streaming", *SHORT],
    "from-prepared": [*TRAIN, "--train_file", "prepared", "--model_type", "modernbert", *SHORT],
    "classifier": ["finetune", "mlm", "--train_file", "labels.tsv", "--save_steps", "10"],
    "tagger": ["finetune", "budget", "--train_file", "tags.conll", "--save_steps", "10", "--num_train_epochs", "10"],
}
COMPARE = ["compare", "budget", "--train_file", "tags.conll", "--seeds", "2", "--max_steps", "10"]
DISTILL = ["distill", "tagger", "--student", "mlm", "--unlabelled_file", "text.txt", "--cache_dir", "cache", *SHORT]
DISTILL += ["--bf16", "false"]
NEW_TEXTS = ["Jean-Luc prefers crème brûlée.", "The naïve élève serves phở bò to Zoë."]
ARGUMENTS = (
    "learning_rate adam_beta2 weight_decay warmup_steps max_steps num_train_epochs per_device_train_batch_size "
    "lr_scheduler_type lr_scheduler_kwargs optim max_grad_norm"
)


def write_text():
    rng = random.Random(0)
    clauses = [(rng.choice(WHO), rng.choice(DOES), rng.choice(WHAT)) for _ in range(1200)]
    lines = (", and ".join(" ".join(clause) for clause in clauses[i : i + 4]) + "." for i in range(0, 1200, 4))
    Path("text.txt").write_text("\n".join(lines) + "\n", encoding="utf-8")
    lines = (" ".join(rng.choice(words) for words in (WHAT, DOES, WHO) * 8) for _ in range(300))
    Path("more.txt").write_text("\n".join(lines) + "\n", encoding="utf-8")
    rows = (f"{' '.join(clause)}\t{'sucré' if 'crème' in clause[2] else 'salé'}" for clause in sorted(set(clauses)))
    Path("labels.tsv").write_text("\n".join(["text\tlabel", *rows]) + "\n", encoding="utf-8")
    sentences = (
        "".join(
            f"{word}\t{tag}\n"
            for part, kind in zip(clause, ("PER", "", "FOOD"), strict=True)
            for word, tag in tagged(part, kind)
        )
        for clause in sorted(set(clauses))
    )
    Path("tags.conll").write_text("\n".join(sentences), encoding="utf-8")


def tagged(words, kind):
    return [(word, f"{'I' if at else 'B'}-{kind}" if kind else "O") for at, word in enumerate(words.split())]


def outputs(folder):
    name = json.loads(Path(folder, "config.json").read_text())["architectures"][0]
    kind = getattr(hf_pcgmlm, name, None) or getattr(transformers, name)
    batch = transformers.AutoTokenizer.from_pretrained(folder)(PROBE, return_tensors="pt")
    with torch.no_grad():
        logits = kind.from_pretrained(folder)(**batch).logits[0]
    return {"ids": batch["input_ids"][0].tolist(), "logits": (logits[3] if logits.ndim > 1 else logits).tolist()}


def stop_at_the_first_checkpoint(command):
    def stop(*_, **__):
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)

    with mock.patch.object(transformers.DefaultFlowCallback, "on_save", stop):
        assert main(command) == 130


class Started(Exception):
    pass


def settings_at_the_start(command):
    """What the trainer of a command holds when training begins."""
    found = {}

    def note(trainer, *_, **__):
        args, config = trainer.args.to_dict(), trainer.model.config.to_dict()
        found.update({name: args[name] for name in ARGUMENTS.split()})
        found["config"] = {k: v for k, v in config.items() if "version" not in k and k != "_name_or_path"}
        found["frozen"] = [name for name, p in trainer.model.named_parameters() if not p.requires_grad]
        found["mlm_probability"] = getattr(trainer.data_collator, "mlm_probability", None)
        found["probe"] = trainer.processing_class(PROBE)["input_ids"] if "--train_file" in command else None
        raise Started

    with mock.patch.object(transformers.Trainer, "train", note), suppress(Started):
        main(command)
    return found


def write(folder):
    folder.mkdir(parents=True)
    os.chdir(folder)
    write_text()
    assert main(["prepare", "--train_file", "text.txt", "--max_seq_length", "32", "--output_dir", "prepared"]) == 0
    expected = {"commands": RUNS, "outputs": {}, "results": {}}
    for name, command in RUNS.items():
        assert main([*command, "--output_dir", name]) == 0
        expected["outputs"][name] = outputs(name)
        expected["results"][name] = json.loads(Path(name, "eval_results.json").read_text())
        for checkpoint in Path(name).glob("checkpoint-*"):
            shutil.rmtree(checkpoint)
        stop_at_the_first_checkpoint([*command, "--output_dir", f"unfinished-{name}"])
    assert main(["export", "tagger", "onnx", "--format", "onnx"]) == main(COMPARE) == 0
    expected["predictions"] = {name: hf_pcgmlm.predict(name, NEW_TEXTS) for name in ("tagger", "onnx")}
    stop_at_the_first_checkpoint([*DISTILL, "--output_dir", "unfinished-distilled"])
    shutil.copytree("unfinished-distilled", "distilled")
    assert main([*DISTILL, "--output_dir", "distilled"]) == 0
    expected["outputs"]["distilled"] = outputs("distilled")
    expected["versions"] = {"torch": str(torch.__version__), "transformers": transformers.__version__}
    result = hf_pcgmlm.finetune("mlm", train_file="labels.tsv", dry_run=True)
    Path("result.pickle").write_bytes(pickle.dumps(result))
    lines = (
        f"{json.dumps(section)}: {{\n" + ",\n".join(f" {json.dumps(k)}: {json.dumps(v)}" for k, v in items.items())
        for section, items in expected.items()
    )
    Path("expected.json").write_text("{\n" + "\n},\n".join(lines) + "\n}\n}\n")


if __name__ == "__main__":
    write(Path(sys.argv[1]).absolute())
