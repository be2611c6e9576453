"""The part of a card that shows how to use the model."""

from transformers import PreTrainedConfig

from ..model.io.lengths import reading_length
from ..utils.display import code_block

IMPORT_LINE = "import hf_pcgmlm  # registers the model type\n"
_FOLDER = '"path/to/this/folder"'
_AUTO_CLASSES = {"fill-mask": "ForMaskedLM", "feature-extraction": "", "text-generation": "ForSeq2SeqLM"}
_OPTIONS = {"regression": ', function_to_apply="none"', "multi_label_classification": ", top_k=None"}


def usage(config: PreTrainedConfig, task: str, is_embedder: bool) -> list[str]:
    """Return a snippet, and for a classifier a sentence on how far it reads. `task` is a pipeline's name."""
    length, notes = reading_length(config, task == "token-classification"), []
    if is_embedder:
        code = f"from sentence_transformers import SentenceTransformer\n\nmodel = SentenceTransformer({_FOLDER})\n"
        code += 'answer = model.encode("Some text.")'
    elif task in _AUTO_CLASSES:
        code = f"from transformers import AutoModel{_AUTO_CLASSES[task]}, AutoTokenizer\n\n"
        code += f"tokenizer = AutoTokenizer.from_pretrained({_FOLDER})\n"
        code += f"model = AutoModel{_AUTO_CLASSES[task]}.from_pretrained({_FOLDER})"
    else:
        is_pair = "pair" in getattr(config, "pcgmlm_columns", {})
        text = '{"text": "Some text.", "text_pair": "Another."}' if is_pair else '"Some text."'
        options = f"truncation=True{_OPTIONS.get(config.problem_type, '')}"
        reach = f"reads only the first {length:,} tokens"
        if task == "token-classification":
            options = f'aggregation_strategy="first", stride={length // 3}'
            reach = f"reads windows of {length:,} tokens and tags each word by itself"
        code = "from transformers import AutoTokenizer, pipeline\n\n"
        code += f"tokenizer = AutoTokenizer.from_pretrained({_FOLDER}, model_max_length={length})\n"
        code += f'classify = pipeline("{task}", {_FOLDER}, tokenizer=tokenizer, {options})\nanswer = classify({text})'
        notes = [f"This pipeline {reach}, so it can differ from `pcgmlm predict`, which the scores are for."]
        if getattr(config, "pcgmlm_tag_scheme", None) in ("BIOES", "BILOU", "BMES"):
            notes.append("The pipeline joins only `B-` and `I-` tags into entities. `pcgmlm predict` joins all.")
    if config.model_type == "modernbert":
        notes.append("It needs transformers 5.1 or later. Older releases ignore `layer_types`, and run it wrongly.")
    return [code_block(IMPORT_LINE * (config.model_type == "pcg-bert") + code, "python"), *notes]
