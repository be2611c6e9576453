"""The models, sequences and timing that the benchmarks share. Each benchmark yields a table's header, then its rows."""

import multiprocessing
import random
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from statistics import mean, median
from typing import Any

import psutil
import torch
import transformers

from hf_pcgmlm import PCGBertConfig, PCGBertForMaskedLM, inspect_tokenizer
from hf_pcgmlm.model.modernbert.models import preset_shape
from hf_pcgmlm.options.pretraining import PretrainOptions
from hf_pcgmlm.pretraining.config import InitialCheckpoints
from hf_pcgmlm.pretraining.data import PretrainingData
from hf_pcgmlm.pretraining.model import final_config
from hf_pcgmlm.pretraining.sizing import prepare_text
from hf_pcgmlm.training.run import Run

Table = Iterator[list[str]]
BERT = "google-bert/bert-base-uncased"
SIZES = {"tiny": (2, 128, 16), "base": (12, 768, 4)}  # layers, width, batch size
_MINILM = {"num_hidden_layers": 6, "hidden_size": 384, "num_attention_heads": 12, "intermediate_size": 1536}


def prepared_run(**options: Any) -> tuple[PretrainingData, transformers.PreTrainedConfig]:
    """Return the text that `pretrain(**options)` would train on, and its model's config."""
    run = Run(PretrainOptions.of(options))
    initial = InitialCheckpoints.open(run.options)
    data, _ = prepare_text(run, initial)
    return data, final_config(run.options, initial, data.tokenizer)


def ratios(numerators: Sequence[float], denominators: Sequence[float]) -> str:
    found = [one / other for one, other in zip(numerators, denominators, strict=True)]
    return f"{median(found):.2f} ({min(found):.2f} to {max(found):.2f})"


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


def sentences_of(path: Path) -> list[str]:
    """The sentences of a CoNLL file, shuffled."""
    sentences = [" ".join(line.split()[0] for line in x.splitlines()) for x in path.read_text().strip().split("\n\n")]
    random.Random(0).shuffle(sentences)
    return sentences


def save_random_model(size: str, head: str, folder: str, data: Path, length: int = 128) -> Any:
    """Save the tiny preset, or a BERT of MiniLM's or BERT-base's shape, with a tokenizer. Returns its config."""
    labels = {"id2label": dict(enumerate(["O", "B-X", "I-X"])), "pcgmlm_window": length, "pcgmlm_tag_scheme": "BIO"}
    if size == "tiny":
        inspect_tokenizer(data / "biomed-test.jsonl.gz", vocab_size=8000, output_dir=folder)
        ids = {f"{role}_token_id": 0 for role in ("pad", "bos", "eos", "cls", "sep")}
        shape = {"vocab_size": len(tokenizer(folder)), "hidden_size": 128, "num_hidden_layers": 4}
        shape |= {"max_position_embeddings": length} | preset_shape(4, 128, 0.0, length)
        config = transformers.ModernBertConfig(**shape, **ids, **labels)
    else:
        tokenizer().save_pretrained(folder)
        config = transformers.BertConfig(**(_MINILM if size == "MiniLM" else dimensions(size)), **labels)
    model = getattr(transformers, f"AutoModelFor{head}").from_config(config)
    if head == "TokenClassification":
        model.classifier.bias.data[0] = 1.5 * model.classifier.weight[0].norm()  # most words are no entity
    model.save_pretrained(folder)
    return config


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
            time.sleep(0.02)  # for the last contender's threads to stop spinning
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
