"""A PEFT adapter's folder, such as LoRA's, opened as its base model with the adapter merged in."""

from pathlib import Path

import transformers
from safetensors.torch import load_file

from pcgmlm_runtime.files import read_json

from ...errors import UsageError, as_usage_error
from ...utils.paths import InMemory
from .loading import ADAPTER, has_tokenizer, load_config, load_model, load_tokenizer

_HEADS = {"SEQ_CLS": "ForSequenceClassification", "TOKEN_CLS": "ForTokenClassification", "FEATURE_EXTRACTION": ""}


def is_adapter(source: object) -> bool:
    return Path(str(source), ADAPTER).is_file() and not Path(str(source), "model.safetensors").exists()


def merged_adapter(folder: str) -> InMemory:
    with as_usage_error(f"the adapter in {folder} cannot be merged", Exception):  # peft has no error class of its own
        from peft import PeftModel

        settings, tensors = read_json(Path(folder, ADAPTER)), load_file(Path(folder, "adapter_model.safetensors"))
        if not (base := settings.get("base_model_name_or_path")):
            raise UsageError(f"{Path(folder, ADAPTER)} names no base_model_name_or_path")
        config = load_config(folder if Path(folder, "config.json").is_file() else base)
        heads = [x for name, x in tensors.items() if name.endswith(("classifier.weight", "classifier.out_proj.weight"))]
        config.num_labels = len(heads[-1]) if heads else config.num_labels
        model_class = getattr(transformers, f"AutoModel{_HEADS.get(str(settings.get('task_type')), 'ForMaskedLM')}")
        model = load_model(base, model_class, config, new_head=True)
        if lacking := [name for name in model.fresh_tensors if not any(key.endswith(name) for key in tensors)]:
            raise UsageError(f"neither {folder} nor its base model {base} has the tensor {lacking[0]}")
        merged = PeftModel.from_pretrained(model, folder).merge_and_unload()
    return InMemory(folder, merged, load_tokenizer(folder if has_tokenizer(folder) else base))
