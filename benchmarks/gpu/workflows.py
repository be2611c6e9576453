"""What users do, on the device. A check takes the device and an empty folder, and returns a line or raises."""

import json
import math
import random
import subprocess
import sys
import time
from pathlib import Path

import torch
from safetensors.torch import load_file

import hf_pcgmlm as pcg
from hf_pcgmlm.model.checkpoint import Checkpoint
from hf_pcgmlm.pretraining.inference import load_language_model
from hf_pcgmlm.training.devices import has_native_bfloat16

from .models import documents

_BUDGET_SECONDS = 60


def _half(device: torch.device) -> dict[str, bool]:
    return {"bf16": True} if has_native_bfloat16(device) else {"fp16": device.type == "cuda"}


def _train(device: torch.device, folder: Path, **options: object) -> str:
    """A short run on the built-in text, which must end below the loss of a uniform guess."""
    options = {"max_steps": 200, "eval_strategy": "no", "use_cpu": device.type == "cpu", **options}
    result = pcg.pretrain(output_dir=str(folder / "model"), **options)
    assert device.type in result["plan"]["device"], result["plan"]
    loss = result.get("eval_blank_loss", result["eval_loss"])  # ELECTRA's whole loss includes the discriminator's
    assert loss < math.log(result["vocab_size"]) - 0.5, loss
    return f"validation loss {loss:.2f} in {result['plan']['precision']}"


def train_eval_and_fill(device: torch.device, folder: Path) -> str:
    (folder / "text.txt").write_text("\n".join(documents()[:200]))
    small = {"max_steps": 150, "model_type": "modernbert", "eval_strategy": "no"} if device.type == "cpu" else {}
    result = pcg.pretrain(output_dir=str(folder / "model"), validation_file=str(folder / "text.txt"), **small)
    assert result["eval_blank_loss"] < result["eval_unigram_loss"] - 0.5, result["eval_blank_loss"]
    again = pcg.evaluate_mlm(folder / "model", [folder / "text.txt"])["eval_loss"]
    assert abs(again - result["eval_loss"]) < 1e-3, (again, result["eval_loss"])
    checkpoint = Checkpoint.open(folder / "model")
    model, tokenizer = load_language_model(checkpoint), checkpoint.tokenizer
    found, expected = (pcg.fill_mask(model.to(on), tokenizer, "This is [MASK] list.")[0][0] for on in (device, "cpu"))
    assert found["token"] == expected["token"] and abs(found["probability"] - expected["probability"]) < 1e-3
    return f"loss {result['eval_blank_loss']:.2f} on masks, against {result['eval_unigram_loss']:.2f} for unigrams"


def train_electra(device: torch.device, folder: Path) -> str:
    return _train(device, folder, objective="electra", **_half(device))


def train_t5(device: torch.device, folder: Path) -> str:
    return _train(device, folder, objective="t5", bf16=has_native_bfloat16(device))


def train_packed_documents(device: torch.device, folder: Path) -> str:
    options = {"model_type": "modernbert", "packing": "documents", "max_seq_length": 512, "optim": "muon"}
    return _train(device, folder, **options, gradient_checkpointing=True, **_half(device))


def train_float16(device: torch.device, folder: Path) -> str:
    return _train(device, folder, model_type="modernbert", optim="muon", fp16=True, gradient_accumulation_steps=2)


def train_streaming_with_workers(device: torch.device, folder: Path) -> str:
    return _train(device, folder, streaming=True, line_by_line=True, dataloader_num_workers=2, **_half(device))


def train_compiled(device: torch.device, folder: Path) -> str:
    return _train(device, folder, model_type="modernbert", torch_compile=True, eval_strategy="steps", **_half(device))


def _command(*words: object) -> list[str]:
    return [sys.executable, "-m", "hf_pcgmlm", *map(str, words)]


def _run_command(*words: object) -> dict:
    done = subprocess.run(_command(*words, "--json"), capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout)


def kill_and_resume(device: torch.device, folder: Path) -> str:
    """With `full_determinism`, a run that is killed and resumed must end with the bits of an unbroken one."""
    options = {"model_type": "modernbert", "optim": "muon", "dropout": 0.1, "full_determinism": True, **_half(device)}
    options |= {"max_steps": 150, "save_steps": 20, "save_total_limit": 10, "do_eval": False}
    flags = [f"--{name}={value}" for name, value in options.items()]
    killed = subprocess.Popen(_command("train", *flags, "--output_dir", folder / "a"), stderr=subprocess.DEVNULL)
    unbroken = subprocess.Popen(
        _command("train", *flags, "--output_dir", folder / "b"), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    while killed.poll() is None and not (folder / "a" / "checkpoint-20").exists():
        time.sleep(0.02)
    killed.kill()
    killed.wait()
    assert not (folder / "a" / "model.safetensors").exists(), "the run ended before it was killed"
    _run_command("train", "--resume_from_checkpoint", "true", "--output_dir", folder / "a")
    assert unbroken.wait(400) == 0
    resumed, whole = (load_file(folder / name / "model.safetensors") for name in "ab")
    gap = max(float((resumed[name] - whole[name]).abs().max()) for name in whole)
    assert gap == 0, f"the weights differ by {gap:.1e}"
    return "the same bits as an unbroken run"


def finetune_predict_and_distill(device: torch.device, folder: Path) -> str:
    """The label says whether a text holds the word `the`."""
    on_cpu, file = device.type == "cpu", folder / "labelled.jsonl"
    texts = list(dict.fromkeys(" ".join(document.split()[:6]) for document in documents()))[: 300 if on_cpu else None]
    labels = [str("the" in text.lower().split()) for text in texts]
    file.write_text("\n".join(json.dumps({"text": x, "label": y}) for x, y in zip(texts, labels, strict=True)))
    _train(device, folder, model_type="modernbert", max_steps=30, max_seq_length=32)
    options = {"max_steps": 40 if on_cpu else 200, "use_cpu": on_cpu, **_half(device)}
    pcg.finetune(folder / "model", train_file=str(file), output_dir=str(folder / "classifier"), **options)
    predicted = [each["label"] for each in pcg.predict(folder / "classifier", [file])]
    accuracy = sum(map(str.__eq__, predicted, labels)) / len(labels)
    scored = pcg.evaluate_classifier(folder / "classifier", [file])["eval_accuracy"]
    assert accuracy > 0.9 and abs(accuracy - scored) < 0.005, (accuracy, scored)
    options = {"student": folder / "model", "output_dir": folder / "student", "cache_dir": str(folder), **options}
    agreement = pcg.distill(folder / "classifier", unlabelled_dataset=texts, **options)["agreement"]["accuracy"]
    assert agreement > 0.8, agreement
    return f"accuracy {accuracy:.1%}, and a student agrees on {agreement:.1%}"


def budget(device: torch.device, folder: Path, train_file: Path | None) -> str:
    """The generated text is the built-in words in random order: 50 million characters that fill any short budget."""
    if train_file is None:
        train_file, words, rng = folder / "text.txt", " ".join(documents()).split(), random.Random(0)
        train_file.write_text("\n".join(" ".join(rng.choices(words, k=200)) for _ in range(40_000)))
    started = time.monotonic()
    places = ["--output_dir", folder / "model", "--cache_dir", folder / "cache"]
    result = _run_command("train", "--train_file", train_file, "--budget", f"{_BUDGET_SECONDS}s", *places)
    took = time.monotonic() - started
    report = f"took {took:.0f} s of {_BUDGET_SECONDS}, at {result['train_tokens_per_second']:,.0f} tokens per second"
    assert abs(took / _BUDGET_SECONDS - 1) < 0.15, f"{report}: {result['command']}"
    return f"{report}: {result['command']}"


OTHERS = [train_compiled, kill_and_resume, train_electra, train_t5, train_packed_documents, train_float16]
OTHERS += [train_streaming_with_workers]
