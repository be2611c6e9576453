"""Pairs of equal models, and batches of the built-in text for them."""

from functools import cache

import torch
import transformers
from transformers import PreTrainedModel, PreTrainedTokenizerBase

import hf_pcgmlm as pcg
from hf_pcgmlm.data.corpus.passages import BuiltinPart
from hf_pcgmlm.data.tokenizing.kinds import train_wordpiece
from hf_pcgmlm.model.packed import ROUNDED_ON
from hf_pcgmlm.readers.documents import ReadCounts, read_documents
from hf_pcgmlm.training.devices import has_native_bfloat16
from hf_pcgmlm.training.loader import Collate, Prefetcher
from hf_pcgmlm.training.objectives import MLM

SMALL = {"hidden_size": 128, "num_attention_heads": 2, "num_hidden_layers": 2, "intermediate_size": 192}
SMALL |= {"vocab_size": 2000}


@cache
def documents() -> list[str]:
    return list(read_documents([BuiltinPart()], None, ReadCounts()))


@cache
def tokenizer() -> PreTrainedTokenizerBase:
    return train_wordpiece(documents(), SMALL["vocab_size"], True)


@cache
def _token_ids() -> list[int]:
    return [i for ids in tokenizer()(documents(), add_special_tokens=False)["input_ids"] for i in ids] * 3


def half_type(device: torch.device) -> torch.dtype:
    return torch.bfloat16 if device.type == "cpu" or has_native_bfloat16(device) else torch.float16


def build(family: str, ours: bool, **settings: object) -> PreTrainedModel:
    """A masked LM without dropout; by default of the size `base`."""
    torch.manual_seed(0)
    if family == "BERT":
        settings |= {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
        if ours:
            return pcg.PCGBertForMaskedLM(pcg.PCGBertConfig(**settings))
        return transformers.BertForMaskedLM(transformers.BertConfig(**settings))
    settings |= {f"{role}_token_id": 0 for role in ("pad", "bos", "eos", "cls", "sep")}
    model_class = pcg.PCGModernBertForMaskedLM if ours else transformers.ModernBertForMaskedLM
    return model_class(transformers.ModernBertConfig(**settings))


def sequences(count: int, length: int, varying: bool) -> list[list[int]]:
    """With `varying`, the first has the full length, and the others from a fifth to all of it."""
    sizes = torch.randint(length // 5 if varying else length, length + 1, (count,)).tolist()
    return [_token_ids()[at * length :][:size] for at, size in enumerate([length, *sizes[1:]])]


def batches(model: PreTrainedModel, device: torch.device, examples: list[list[list[int]]]) -> list[dict[str, object]]:
    """The model's arguments on the device. Our classes also get the layout, as they do from the trainer's loader."""
    ROUNDED_ON.add(device.type)  # so that a CPU takes a GPU's layouts
    host_work = MLM.host_work(model, device) if type(model).__name__.startswith("PCG") else None
    collate, prefetcher = Collate(pcg.PCGMLMCollator(tokenizer(), seed=0), None, host_work), Prefetcher()
    return [batch | prefetcher.arguments(batch) for batch in prefetcher.send(list(map(collate, examples)), device)]
