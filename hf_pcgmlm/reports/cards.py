"""The README.md of a run: what was trained, on what, how well, and how to do it again."""

import math
import platform
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import EvalResult, ModelCardData, metadata_load
from transformers import PreTrainedConfig, PreTrainedModel

from pcgmlm_runtime.description import MODULES
from pcgmlm_runtime.files import ONNX_FILE
from pcgmlm_runtime.settings import COLUMNS, TAG_SCHEME, Settings, reading_length, task_of

from .. import __version__
from ..model.checkpoint import Checkpoint
from ..readers.documents import names_of
from ..utils.atomic import sealed
from ..utils.display import code_block, markdown_text, number, printable
from ..utils.paths import without_root
from .plots import loss_curve
from .summary import baseline_facts, before_and_after, described_metrics, label_cells, metric_name

CARD, CURVE = "README.md", "loss.svg"
_TIMINGS = ("runtime", "per_second", "preparation_time", "epoch")
_BASELINE_NOTE = (
    "The loss and the accuracy cover all tokens selected for masking, some of which the model sees unchanged. "
    "The loss on masked tokens covers only those that became the mask token. The further it lies below the unigram "
    "baseline, the more the model has learned from context."
)
# The Hub refuses a licence that it does not list. Any other than these is written as `other`, with its name.
_HUB_LICENSES = re.compile(
    r"apache-2\.0|mit|bsd|bsd-[23]-clause|cc0-1\.0|cc-by(-nc)?(-sa|-nd)?-4\.0|cc-by(-nc)?(-sa)?-3\.0|[al]?gpl-3\.0"
    r"|gpl-2\.0|lgpl-2\.1|mpl-2\.0|afl-3\.0|isc|unlicense|odbl|odc-by|openrail|creativeml-openrail-m|unknown|other"
)


def data_sources(
    parts: Sequence[object], validation_parts: Sequence[object], has_validation: bool, test_parts: Sequence[object] = ()
) -> dict[str, str]:
    source, validation, test = (names_of(list(map(without_root, x))) for x in (parts, validation_parts, test_parts))
    found = {"source": source, "validation set": (validation or f"part of {source}") if has_validation else "none"}
    return found | ({"test set": test} if test else {})


def results_only(metrics: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in metrics.items() if not name.endswith(_TIMINGS)}


def _table(rows: Mapping[str, object]) -> str:
    cells = (f"| {markdown_text(name)} | {markdown_text(number(value))} |" for name, value in rows.items())
    return "\n".join(["| | |", "|---|---|", *cells])


def _hub_name(source: str | None) -> str | None:
    return source if source and re.fullmatch(r"[\w.-]+(/[\w.-]+)?", source) and not Path(source).exists() else None


def _public_base(source: str | None) -> str | None:
    """The model on the Hub that a chain of runs began with. Each run's card passes its name on to the next."""
    if source and (card := Path(source, "README.md")).is_file():
        with suppress(ValueError, yaml.YAMLError):
            found = (metadata_load(card) or {}).get("base_model")
            return found if isinstance(found, str) else None
    return _hub_name(source)


def _table_by_label(result: Mapping[str, Any]) -> str:
    rows = (f"| {markdown_text(name)} | {' | '.join(cells)} |" for name, cells in label_cells(result).items())
    return "\n".join(["| | precision | recall | F1 | support |", "|---" * 5 + "|", *rows])


@dataclass
class Card:
    name: str
    task: str  # a Hub pipeline tag
    model: PreTrainedModel
    base_model: str | None
    dataset: str | None  # its name on the Hub
    data: Mapping[str, object]  # starts with `data_sources`
    sections: Mapping[str, Mapping[str, object]]
    metrics: Mapping[str, Any]
    command: str
    warnings: Sequence[str] = ()
    by_file: Mapping[str, Any] | None = None  # each validation file's metrics `before` and `after`
    result: Mapping[str, Any] = field(default_factory=dict)  # of `finetune`, with each label's scores and the intervals
    about: dict[str, Any] = field(default_factory=dict)  # its `license`, its `language`, and whether it is `cased`
    is_trained: bool = True  # False for a pretrained model that was only trimmed or cut
    truncates: bool = False  # whether a classifier was scored on the starts of long texts
    teacher: str | None = None
    beside_teacher: Mapping[str, str] = field(default_factory=dict)  # shown in place of the metrics

    def _metadata(self, is_embedder: bool) -> str:
        dataset, measured_on = _hub_name(self.dataset), printable(self.data["validation set"])
        name = re.sub(r"[^a-z0-9.+]+", "-", (self.about.get("license") or "").lower()).strip("-") or None
        results = [
            EvalResult(
                self.task,
                dataset or "custom",
                measured_on,
                key.removeprefix("eval_"),
                value,
                metric_name=metric_name(key),
            )
            for key, value in results_only(self.metrics).items()
            if key.startswith("eval_") and isinstance(value, float) and math.isfinite(value)
        ]
        return ModelCardData(
            model_name=printable(self.name),
            library_name="sentence-transformers" if is_embedder else "transformers",
            pipeline_tag=self.task,
            tags=["hf-pcgmlm"],
            base_model=_public_base(self.base_model and str(self.base_model)),
            license=name if not name or _HUB_LICENSES.fullmatch(name) else "other",
            license_name=name if name and not _HUB_LICENSES.fullmatch(name) else None,
            language=self.about.get("language"),
            datasets=[dataset] if dataset else None,
            eval_results=results or None,
        ).to_yaml()

    def write(self, folder: Path, history: Sequence[dict[str, Any]]) -> None:
        kind, is_embedder = self.model.config.model_type, (folder / "modules.json").exists()
        origin = f"from {markdown_text(without_root(self.base_model))}" if self.base_model else "from scratch"
        origin = f"trained {origin}" if self.is_trained else f"derived {origin}, without training,"
        origin += f" on text that was model-labelled by {markdown_text(self.teacher)}," if self.teacher else ""
        libraries = ("transformers", "torch", "tokenizers", "datasets", "accelerate")
        versions = {"hf-pcgmlm": __version__} | {name: version(name) for name in libraries}
        versions["Python"] = platform.python_version()
        by_file = {without_root(name): losses for name, losses in before_and_after(self.by_file or {}).items()}
        results = {
            metric_name(key): text for key, text in described_metrics(results_only(self.metrics), self.result).items()
        } | baseline_facts(self.result)
        blocks = [
            f"---\n{self._metadata(is_embedder and self.task == 'feature-extraction')}\n---",
            f"# {markdown_text(self.name)}",
            f"A {kind} model of {self.model.num_parameters():,} parameters, {origin} with hf-pcgmlm. "
            f"It {'keeps' if self.about.get('cased') else 'ignores'} letter case. "
            "It reflects its training data, errors and biases included, and was measured only as shown here.",
            *(f"> **Warning.** {markdown_text(warning)}" for warning in self.warnings),
            *usage(self.model.config, self.task, is_embedder, self.truncates),
            "## Evaluation results",
            _table(self.beside_teacher or results) if results or self.teacher else "Nothing was evaluated.",
            *([_BASELINE_NOTE] if "eval_unigram_loss" in self.metrics else []),
            *([f"### Before and after training\n\n{_table(by_file)}"] if by_file else []),
            *([f"### By label\n\n{_table_by_label(self.result)}"] if self.result.get("by_label") else []),
            f"![Loss against training steps]({CURVE})",
            *(f"## {title}\n\n{_table(rows)}" for title, rows in {"Data": self.data, **self.sections}.items()),
            f"## Reproduce\n\n{code_block(self.command, 'sh')}",
            _table(versions),
        ]
        (folder / CARD).write_bytes(sealed("\n\n".join([*blocks, ""]).encode()))
        (folder / CURVE).write_bytes(sealed(loss_curve(history, self.by_file or {}).encode()))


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
    return [*first, code_block((IMPORT_LINE if config.model_type == "pcg-bert" else "") + code, "python"), *notes]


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


_FRONT_MATTER = re.compile(r"(?:\ufeff?---\r?\n.*?\n---\r?\n)?", re.DOTALL)
_OUR_USAGE = re.compile(r"^```python\n.*?(?=^## Evaluation results$)", re.DOTALL | re.MULTILINE)


def write_card(
    source: Checkpoint, folder: Path, config: PreTrainedConfig, form: str, package: str | None = None
) -> None:
    """Add the card and its plot to an exported model. `form` completes "This is an export of that model ..."."""
    path, needs_snippet = source.file(CARD), package or (folder / ONNX_FILE).exists()
    if path is None and not needs_snippet:
        return
    content = path.read_bytes() if path else b""
    card = content.decode(errors="surrogateescape").replace(IMPORT_LINE, "").replace("A pcg-bert model", "A bert model")
    if needs_snippet:
        usage = "\n\n".join(onnx_usage(config, TRUNCATES in card, package, (folder / MODULES).exists())) + "\n\n"
        generated = _OUR_USAGE.search(card) if sealed(content) == content else None  # else it may hold the user's words
        start, end = generated.span() if generated else [len(_FRONT_MATTER.findall(card)[0])] * 2
        card = card[:start] + usage + card[end:]
    card += f"\nThis is an export of {'that' if path else 'a'} model {form}.\n\n"
    (folder / CARD).write_bytes(sealed(card.encode(errors="surrogateescape")))
    if curve := source.file(CURVE):
        (folder / CURVE).write_bytes(curve.read_bytes())
