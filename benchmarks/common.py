"""The models, sequences and timing that the benchmarks share. Each benchmark yields a table's header, then its rows."""

import json
import multiprocessing
import random
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from statistics import mean
from typing import Any

import psutil
import torch
import transformers

from hf_pcgmlm import PCGBertConfig, PCGBertForMaskedLM, PCGMLMTrainer, compare
from hf_pcgmlm.commands.common.arguments import checked_arguments
from hf_pcgmlm.commands.pretrain.config import resolve_pretraining
from hf_pcgmlm.commands.pretrain.dataset import PretrainingData, find_parts
from hf_pcgmlm.commands.pretrain.setup import PretrainingSetup
from hf_pcgmlm.config.options import PRETRAIN_OPTIONS
from hf_pcgmlm.config.presets import BudgetPreset
from hf_pcgmlm.config.resolve import Sources
from hf_pcgmlm.reports.comparison import ModelResult

Table = Iterator[list[str]]
BERT = "google-bert/bert-base-uncased"
GOOGLE = "google/bert_uncased_L-2_H-128_A-2"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SIZES = {"tiny": (2, 128, 16), "mini": (4, 256, 16), "base": (12, 768, 8)}  # layers, width, batch size
QUIET = {"save_strategy": "no", "eval_strategy": "no", "overwrite_output_dir": True}
# The comparisons of BERT's initializations and objectives train as transformers' users do.
BERT_WITH_ADAMW = {"model_type": "bert", "optim": "adamw_torch_fused", "weight_decay": 0.01, "mlm_probability": 0.15}
BERT_WITH_ADAMW |= {"warmup_steps": 0.1, "decay_share": 0.3, "dropout": 0.0}
TASKS = {  # the files, the epochs and the learning rate
    "EWT": ("en_ewt-ud-dev.conllu", "en_ewt-ud-test.conllu", 5, 1e-3),
    "SST-2": ("sst2-train.txt", "sst2-dev.txt", 2, 3e-4),
}
LABELLED = {  # the training and the development set
    "NCBI": ("ncbi-disease-train.tsv", "ncbi-disease-dev.tsv"),
    "SST-2": ("sst2-train.txt", "sst2-dev.txt"),
    "ChemProt": ("chemprot-train.jsonl", "chemprot-dev.jsonl"),
    "Swahili": ("swahili-ner-train.txt", "swahili-ner-dev.txt"),
}


def wikipedia(data: Path) -> dict[str, Any]:
    return {"train_file": data / "wikipedia-train.jsonl.gz", "validation_file": data / "wikipedia-test.jsonl.gz"}


def pretraining_setup(**options: Any) -> tuple[PretrainingSetup, Callable[[], PCGMLMTrainer]]:
    """What `pretrain(**options)` would train on, and a function that builds its trainer."""
    config = resolve_pretraining(Sources.read("train", options, PRETRAIN_OPTIONS))
    args = checked_arguments(config)
    setup = PretrainingSetup(config, PretrainingData(config, args, find_parts(config, args)), args.world_size)
    return setup, lambda: setup.trainer(setup.schedule(config).trainer_values(has_validation_set=True))


def preset_flags(preset: BudgetPreset) -> dict[str, Any]:
    shape = {"size": preset.size, "num_layers": preset.num_layers, "vocab_size": preset.vocab_size}
    return {**shape, "per_device_train_batch_size": preset.batch_size, "learning_rate": preset.learning_rate}


def budgeted_run(data: Path, minutes: float, folder: str, **more: Any) -> tuple[dict[str, Any], float]:
    """The command as a user runs it, with nothing cached. Returns its result, and the seconds until it exited."""
    flags = {**wikipedia(data), "budget": f"{minutes:g}m", "output_dir": f"{folder}/model", "cache_dir": folder, **more}
    command = [sys.executable, "-m", "hf_pcgmlm", "train", "--json", *(f"--{k}={v}" for k, v in flags.items())]
    start = time.perf_counter()
    return json.loads(subprocess.check_output(command)), time.perf_counter() - start


def compared(
    models: Sequence[str], train_file: Path, validation_file: Path, control: bool = False, **options: Any
) -> list[ModelResult]:
    """Each model's line of `pcgmlm compare`, and last that of the control, if it is asked for."""
    with tempfile.TemporaryDirectory() as folder:
        files = {"train_file": train_file, "validation_file": validation_file}
        result = compare(models, **files, control=control, output_dir=folder, **options)
    if result["failures"]:
        raise RuntimeError(result["failures"])
    return result["models"]


def fine_tuned(
    data: Path, models: Sequence[str], task: str, rate: float | None = None, control: bool = False
) -> list[list[float]]:
    """Each model's accuracy for each of three seeds, in the order of `compared`."""
    train, validation, epochs, usual = TASKS[task]
    settings = {"num_train_epochs": epochs, "learning_rate": rate or usual, "metric_for_best_model": "accuracy"}
    return [line["scores"] for line in compared(models, data / train, data / validation, control, **settings)]


def spread(shares: Sequence[float]) -> str:
    return f"{100 * mean(shares):.1f} ({100 * min(shares):.1f} to {100 * max(shares):.1f})"


@cache
def tokenizer(name: str = BERT) -> Any:
    return transformers.AutoTokenizer.from_pretrained(name)


def lines(path: Path) -> list[str]:
    return [line for line in path.read_text(encoding="utf-8").split("\n") if line.strip()]


def full_sequences(path: Path, length: int, name: str = BERT) -> list[list[int]]:
    tok = tokenizer(name)
    ids = [i for line in tok(lines(path), add_special_tokens=False)["input_ids"] for i in line]
    start = [] if tok.cls_token_id is None else [tok.cls_token_id]
    end, room = tok("")["input_ids"][-1], length - len(start) - 1
    return [[*start, *ids[at : at + room], end] for at in range(0, len(ids) - room, room)]


def varying_sequences(path: Path, length: int) -> list[list[int]]:
    sequences = tokenizer()(lines(path), truncation=True, max_length=length)["input_ids"]
    random.Random(0).shuffle(sequences)
    return sequences


def dimensions(size: str) -> dict[str, int]:
    layers, width, _ = SIZES[size]
    return {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "num_attention_heads": width // 64,
        "intermediate_size": 4 * width,
    }


def ours(size: str) -> Any:
    return PCGBertForMaskedLM(PCGBertConfig(**dimensions(size), init_seed=0))


def baseline(size: str) -> Any:
    """With the weights of `ours`."""
    model = transformers.BertForMaskedLM(transformers.BertConfig(**dimensions(size), attn_implementation="sdpa"))
    model.load_state_dict(ours(size).state_dict())
    return model


def stepper(model: Any) -> Callable[[Any], None]:
    """A whole training step: forward, backward, clipping, fused AdamW."""
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

    def step(batch: Any) -> None:
        model(**batch).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def interleaved(
    contenders: dict[str, Callable[[Any], Any]], inputs: Sequence[Any], warm_up: int = 1
) -> dict[str, list[float]]:
    """Seconds for each input, the contenders taking turns so that the machine's drift hits all alike."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for item in [*inputs[:warm_up], *inputs]:
        for name, function in contenders.items():
            start = time.perf_counter()
            function(item)
            seconds[name].append(time.perf_counter() - start)
    return {name: values[warm_up:] for name, values in seconds.items()}


def in_fresh_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def private_megabytes() -> float:
    """This process's resident memory, mapped files aside."""
    info = psutil.Process().memory_info()
    return (info.rss - getattr(info, "shared", 0)) / 1e6


@contextmanager
def sampled_memory() -> Iterator[list[float]]:
    samples, done = [private_megabytes()], threading.Event()

    def watch() -> None:
        while not done.wait(0.005):
            samples.append(private_megabytes())

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield samples
    finally:
        done.set()
        watcher.join()
