"""Have a released version write what later ones must go on opening: `write_fixtures.py FOLDER`.

Run it with that version first on `PYTHONPATH`. What it wrote for a release is never written again.
"""

import argparse
import importlib
import inspect
import io
import json
import os
import random
import shutil
import signal
import sys
from contextlib import redirect_stdout, suppress
from pathlib import Path
from unittest import mock

import torch
import transformers

import hf_pcgmlm
from hf_pcgmlm.cli.main import COMMANDS, main
from hf_pcgmlm.cli.parser import Parser

WHO = ["Zoë", "José", "the naïve élève", "Müller", "a señora", "Françoise"]
DOES = ["orders", "prefers", "forgets", "sautés", "serves"]
WHAT = ["crème brûlée", "a piñata", "café crème", "Käsespätzle", "phở bò", "jalapeños", "smörgåsbord"]
PROBE = "Zoë prefers [MASK] brûlée, and Müller sautés jalapeños."
SHAPE = "hidden_size=8,num_attention_heads=2,intermediate_size=16,max_position_embeddings=128"
TRAIN = ["train", "--train_file", "text.txt", "--config_overrides", SHAPE]
RUNS = {
    "mlm": [*TRAIN, "--save_steps", "25"],
    "electra": [*TRAIN, "--objective", "electra", "--num_train_epochs", "4", "--save_steps", "10"],
    "classifier": ["finetune", "mlm", "--train_file", "labels.tsv", "--learning_rate", "0.01", "--save_steps", "10"],
}
MODERN_SHAPE = "hidden_size=16,num_attention_heads=2,intermediate_size=16"
RUNS_SINCE_FORMAT_2 = {
    "budget": [*TRAIN[:-1], MODERN_SHAPE, "--budget", "2m", "--save_steps", "100"],
    "packed": [*TRAIN, "--packing", "documents", "--tokenizer_type", "bpe", "--max_steps", "20", "--save_steps", "10"],
    "tagger": ["finetune", "budget", "--train_file", "tags.conll", "--save_steps", "10"],
}
# Commands whose JSON output must keep its keys.
REPORTS = [
    "train --train_file text.txt --dry_run",
    "train --train_file text.txt --dry_run --budget 1m --max_steps 9",
    f"train --train_file text.txt --config_overrides {SHAPE} --max_steps 2 --output_dir scratch/new",
    f"train --train_file text.txt --config_overrides {SHAPE} --max_steps 2 --output_dir scratch/stream --streaming",
    "train --train_file text.txt --model_name_or_path mlm --max_steps 2 --output_dir scratch/adapted",
    "finetune mlm --train_file labels.tsv --test_file labels.tsv --max_steps 2 --output_dir scratch/classifier",
    "finetune mlm --train_file tags.conll --max_steps 2 --output_dir scratch/tagger",
    "fill mlm [MASK]",
    "tokenizer text.txt",
    "mask mlm text.txt",
    "eval mlm text.txt --baseline budget",
    "eval electra text.txt",
    "eval classifier labels.tsv",
    "eval tagger tags.conll",
    "score mlm José",
    "predict classifier labels.tsv",
    "predict tagger labels.tsv",
    "export mlm scratch/exported",
]
# Commands whose settings are nearly all defaults. An unfinished run of each must go on under the same ones.
DEFAULTS = [
    "",
    "--objective electra",
    "--train_file text.txt",
    "--train_file text.txt --max_steps 50 --size mini",
    "--train_file text.txt --size small",
    "--train_file text.txt --objective electra",
    "--train_file text.txt --objective electra --size mini",
    "--train_file text.txt --objective t5",
    "--train_file text.txt --model_type modernbert",
    "--train_file text.txt --model_type roberta",
    "--train_file text.txt --config_name mlm",
    "--train_file text.txt --model_name_or_path mlm",
]
ARGUMENTS = (
    "learning_rate adam_beta2 weight_decay warmup_steps max_steps num_train_epochs per_device_train_batch_size "
    "lr_scheduler_type lr_scheduler_kwargs optim max_grad_norm"
)


def write_text():
    rng = random.Random(0)
    clauses = [(rng.choice(WHO), rng.choice(DOES), rng.choice(WHAT)) for _ in range(1200)]
    lines = (", and ".join(" ".join(clause) for clause in clauses[i : i + 4]) + "." for i in range(0, 1200, 4))
    Path("text.txt").write_text("\n".join(lines) + "\n", encoding="utf-8")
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


def key_paths(value, prefix=""):
    """Every key of a JSON value, as `outer.inner`. The items of a list count as one."""
    if isinstance(value, list):
        return {path for item in value for path in key_paths(item, prefix)}
    items = value.items() if isinstance(value, dict) else ()
    return {path for key, inner in items for path in (prefix + key, *key_paths(inner, f"{prefix}{key}."))}


def json_keys(command):
    with redirect_stdout(io.StringIO()) as out:
        assert main([*command.split(), "--json"]) == 0
    return sorted(key_paths(json.loads(out.getvalue())))


def parameters(function):
    return [[p.name, p.kind.name, p.default is p.empty] for p in inspect.signature(function).parameters.values()]


def public_calls():
    """Each public function, class and method that this package defines, with its arguments."""
    calls = {}
    for name in hf_pcgmlm.__all__:
        value = getattr(hf_pcgmlm, name)
        calls[name] = parameters(value) if callable(value) else None
        for member in dir(value) if inspect.isclass(value) else ():
            found = getattr(value, member, None)
            ours = str(getattr(getattr(found, "fget", found), "__module__", "")).startswith("hf_pcgmlm")
            if ours and (member == "__call__" or not member.startswith("_")):
                calls[f"{name}.{member}"] = parameters(found) if callable(found) else None
    return calls


def flags(command):
    """Each flag with a value that it takes. Trainer's own come and go with its version, and are left out."""
    parser = Parser()
    importlib.import_module(f"hf_pcgmlm.cli.subcommands.{command}").configure(parser)
    trainers = set(inspect.signature(transformers.TrainingArguments).parameters)
    return {
        flag: [] if action.nargs in (0, argparse.OPTIONAL) else ["1"]
        for action in parser._actions
        for flag in action.option_strings
        if action.dest != "help" and not (action.dest in trainers and command in ("train", "finetune"))
    }


def write(folder):
    folder.mkdir(parents=True)
    os.chdir(folder)
    write_text()
    runs = RUNS | RUNS_SINCE_FORMAT_2
    expected = {"commands": runs, "outputs": {}, "results": {}}
    for name, command in runs.items():
        assert main([*command, "--output_dir", name]) == 0
        expected["outputs"][name] = outputs(name)
        expected["results"][name] = json.loads(Path(name, "eval_results.json").read_text())
        for checkpoint in Path(name).glob("checkpoint-*"):
            shutil.rmtree(checkpoint)
        stop_at_the_first_checkpoint([*command, "--output_dir", f"unfinished-{name}"])
    expected["defaults"] = {given: settings_at_the_start(["train", *given.split()]) for given in DEFAULTS}
    expected["keys"] = {command: json_keys(command) for command in REPORTS}
    for scratch in ("ckpt", "scratch"):
        shutil.rmtree(scratch, ignore_errors=True)
    expected["calls"], expected["flags"] = public_calls(), {command: flags(command) for command in COMMANDS}
    lines = (
        f"{json.dumps(section)}: {{\n" + ",\n".join(f" {json.dumps(k)}: {json.dumps(v)}" for k, v in items.items())
        for section, items in expected.items()
    )
    Path("expected.json").write_text("{\n" + "\n},\n".join(lines) + "\n}\n}\n")


if __name__ == "__main__":
    write(Path(sys.argv[1]).absolute())
