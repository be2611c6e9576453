"""Needs the hf-pcgmlm package."""

from hf_pcgmlm import (  # noqa: F401
    PCGBertConfig,
    PCGBertModel,
    PCGBertForMaskedLM,
    PCGBertForSequenceClassification,
    PCGBertForTokenClassification,
    PCGBertForQuestionAnswering,
    PCGBertForMultipleChoice,
)
