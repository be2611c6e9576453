"""Exact, fast masked-LM pretraining for the Hugging Face Trainer. Importing it registers its Auto classes."""

import importlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

import transformers

from .data.collator import PCGMLMCollator, mlm_batch
from .data.span_collator import PCGSpanCorruptionCollator
from .data.vocabulary import special_ids
from .masking.functions import apply_mlm_mask, mlm_mask, whole_word_spans
from .model.checkpoint import hf_bert_encoder_sd, load_bert, load_hf_bert, save_bert
from .model.classifiers import PCGBertForSequenceClassification, PCGBertForTokenClassification
from .model.config import AUTO_CLASSES, BertConfig, PCGBertConfig
from .model.electra import PCGElectraForPreTraining
from .model.plain import BertEncoder, BertForMLM, BertLayer
from .model.pretrained import PCGBertForMaskedLM, PCGBertModel
from .model.speed_up import speed_up
from .pcg32 import PCG32

if TYPE_CHECKING:
    from .training.evaluation import evaluate_mlm
    from .training.export import export
    from .training.finetune import finetune
    from .training.inference import fill_mask, pseudo_log_likelihood
    from .training.pretrain import pretrain
    from .training.trainer import PCGMLMTrainer

__version__ = "0.2.0"
__all__ = [
    "MASKED_LM_METRIC",
    "PCG32",
    "BertConfig",
    "BertEncoder",
    "BertForMLM",
    "BertLayer",
    "PCGBertConfig",
    "PCGBertForMaskedLM",
    "PCGBertForSequenceClassification",
    "PCGBertForTokenClassification",
    "PCGBertModel",
    "PCGElectraForPreTraining",
    "PCGMLMCollator",
    "PCGMLMTrainer",
    "PCGSpanCorruptionCollator",
    "apply_mlm_mask",
    "evaluate_mlm",
    "export",
    "fill_mask",
    "finetune",
    "hf_bert_encoder_sd",
    "load_bert",
    "load_hf_bert",
    "mlm_batch",
    "mlm_mask",
    "pretrain",
    "pseudo_log_likelihood",
    "save_bert",
    "special_ids",
    "speed_up",
    "whole_word_spans",
]

MASKED_LM_METRIC = str(Path(__file__).parent / "training" / "masked_lm.py")  # for `evaluate.load`

# These need Trainer or `datasets`, which take seconds to import.
_LAZY = {
    "PCGMLMTrainer": "trainer",
    "evaluate_mlm": "evaluation",
    "export": "export",
    "fill_mask": "inference",
    "finetune": "finetune",
    "pretrain": "pretrain",
    "pseudo_log_likelihood": "inference",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".training.{_LAZY[name]}", __name__), name)


def _register() -> None:
    for auto, ours in AUTO_CLASSES.items():
        key = PCGBertConfig.model_type if auto == "AutoConfig" else PCGBertConfig
        getattr(transformers, auto).register(key, globals()[ours], exist_ok=True)
    transformers.AutoTokenizer.register(PCGBertConfig, transformers.BertTokenizer, exist_ok=True)


_register()
