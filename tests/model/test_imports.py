import pickle

import pytest
from helpers import run_python

from hf_pcgmlm.migrations import MOVED_MODULES

A_CLASS_OF_EACH = {
    "data.span_collator": "PCGSpanCorruptionCollator",
    "model.bert.reading_heads": "PCGBertForMultipleChoice",
    "model.electra": "ElectraOutput",
    "model.plain": "BertLayer",
}


@pytest.mark.parametrize(("module", "name"), A_CLASS_OF_EACH.items())
def test_a_pickle_finds_a_class_under_its_old_module(module, name):
    found = pickle.loads(f"chf_pcgmlm.{module}\n{name}\n.".encode())
    assert (found.__module__, found.__name__) == (f"hf_pcgmlm.{MOVED_MODULES[module]}", name)


@pytest.mark.slow
@pytest.mark.parametrize("first", ["import transformers", "import hf_pcgmlm.model.base"])
def test_any_order_of_imports_registers_the_auto_classes_and_sets_no_cache_size(first):
    script = f"""
import os
os.environ.pop("LRU_CACHE_CAPACITY", None)
{first}
import hf_pcgmlm, transformers
print(type(transformers.AutoConfig.for_model("pcg-bert")).__name__, os.environ.get("LRU_CACHE_CAPACITY"))"""
    assert run_python("-c", script).split() == ["PCGBertConfig", "None"]
