"""The part of a card that shows how to use the model."""

from transformers import PreTrainedConfig

from pcgmlm_runtime.settings import COLUMNS, TAG_SCHEME, Settings, reading_length, task_of

from ..utils.display import code_block

IMPORT_LINE = "import hf_pcgmlm  # registers the model type\n"
TRUNCATES = "truncate=True"
_FOLDER = '"path/to/this/folder"'
_AUTO_CLASSES = {"fill-mask": "ForMaskedLM", "feature-extraction": "", "text-generation": "ForSeq2SeqLM"}
_OPTIONS = {"regression": ', function_to_apply="none"', "multi_label_classification": ", top_k=None"}
_TELEMETRY_OFF = 'import os\n\nos.environ["ORT_DISABLE_TELEMETRY"] = "1"\n\n'


def _example(config: PreTrainedConfig) -> str:
    is_pair = "pair" in (Settings.of(config).columns if task_of(config) else getattr(config, COLUMNS, {}))
    return '{"text": "Some text.", "text_pair": "Another."}' if is_pair else '"Some text."'


def _with_predictor(config: PreTrainedConfig, truncates: bool, package: str | None = None) -> str:
    """Return the snippet that gives the answers which the card's scores are for."""
    options = [TRUNCATES] if truncates else []
    if package:
        code = f"import {package}\n\nmodel = {package}.load({', '.join(options)})\n"
    else:
        code = f"from pcgmlm_runtime import Predictor\n\nmodel = Predictor({', '.join([_FOLDER, *options])})\n"
    return code_block(f"{code}answer = model.predict({_example(config)})", "python")


def _with_pipeline(config: PreTrainedConfig, task: str) -> tuple[str, list[str]]:
    """Return a classifier's snippet for transformers alone, and how its answers differ."""
    length = reading_length(config, task == "token-classification")
    options, reach = (
        f"truncation=True{_OPTIONS.get(config.problem_type, '')}",
        f"reads only the first {length:,} tokens",
    )
    if task == "token-classification":
        options = f'aggregation_strategy="first", stride={length // 3}'
        reach = f"reads chunks of {length:,} tokens and tags each word by itself"
    code = "from transformers import AutoTokenizer, pipeline\n\n"
    code += f"tokenizer = AutoTokenizer.from_pretrained({_FOLDER}, model_max_length={length})\n"
    code += f'classify = pipeline("{task}", {_FOLDER}, tokenizer=tokenizer, {options})\n'
    code += f"answer = classify({_example(config)})"
    notes = [f"This pipeline {reach}, so it can differ from `Predictor`, which the scores are for."]
    if getattr(config, TAG_SCHEME, None) in ("BIOES", "BILOU", "BMES"):
        notes.append("The pipeline joins only `B-` and `I-` tags into entities. `Predictor` joins all.")
    return code, notes


def _with_sentence_transformers(options: str = "") -> str:
    code = f"from sentence_transformers import SentenceTransformer\n\nmodel = SentenceTransformer({_FOLDER}{options})\n"
    return code + 'answer = model.encode("Some text.")'


def usage(config: PreTrainedConfig, task: str, is_embedder: bool, truncates: bool) -> list[str]:
    """Return the blocks of a run's card that show its use. `task` is a pipeline's name."""
    first, notes = list[str](), list[str]()
    if is_embedder and task in _AUTO_CLASSES:
        code = _with_sentence_transformers()
    elif task in _AUTO_CLASSES:
        code = f"from transformers import AutoModel{_AUTO_CLASSES[task]}, AutoTokenizer\n\n"
        code += f"tokenizer = AutoTokenizer.from_pretrained({_FOLDER})\n"
        code += f"model = AutoModel{_AUTO_CLASSES[task]}.from_pretrained({_FOLDER})"
    else:
        first = [
            _with_predictor(config, truncates),
            "`pcgmlm_runtime` comes with hf-pcgmlm. With transformers instead:",
        ]
        code, notes = _with_pipeline(config, task)
    if config.model_type == "modernbert":
        notes.append("It needs transformers 5.1 or later. Older releases ignore `layer_types`, and run it wrongly.")
    return [*first, code_block(IMPORT_LINE * (config.model_type == "pcg-bert") + code, "python"), *notes]


def onnx_usage(config: PreTrainedConfig, truncates: bool, package: str | None, is_embedder: bool) -> list[str]:
    """Return those blocks for an ONNX folder, or for the wheel of `package`."""
    if task_of(config):
        return [_with_predictor(config, truncates, package)]
    if is_embedder:
        return [code_block(_TELEMETRY_OFF + _with_sentence_transformers(', backend="onnx"'), "python")]
    code = f"{_TELEMETRY_OFF}import onnxruntime\nfrom transformers import AutoTokenizer\n\nfolder = {_FOLDER}\n"
    code += 'batch = AutoTokenizer.from_pretrained(folder)(["Some text."], return_tensors="np")\n'
    code += 'session = onnxruntime.InferenceSession(f"{folder}/model.onnx")\n'
    code += "(answer,) = session.run(None, {node.name: batch[node.name] for node in session.get_inputs()})"
    return [code_block(code, "python")]
