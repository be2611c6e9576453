"""Records that wrap their text and labels in a tool's own way, rewritten with a plain column for each."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial

from ..reading.columns import cell
from ..reading.records import Record
from .spans import holds_spans

Unwrap = Callable[[Record, Counter[str]], Record | None]  # None for a record that is left out, and counted


def _dicts(value: object) -> list[dict]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def _is_label_studio_task(record: Record) -> bool:
    return isinstance(record.values.get("data"), dict) and isinstance(record.values.get("annotations"), list)


def _label_studio(record: Record, skipped: Counter[str], controls: Sequence[str]) -> Record | None:
    """A task's data, and a column for each control, from the annotation marked as ground truth or else the last."""
    finished = [each for each in _dicts(record.values.get("annotations")) if not each.get("was_cancelled")]
    if not finished or not _is_label_studio_task(record):
        skipped["without a label"] += 1
        return None
    skipped["further annotations of a text"] += len(finished) - 1
    chosen = next((each for each in finished if each.get("ground_truth")), finished[-1])
    columns: dict[str, object] = dict.fromkeys(controls)
    spans: dict[str, list[dict]] = {}
    for result in _dicts(chosen.get("result")):
        name, value = str(result.get("from_name", "label")), result.get("value")
        if isinstance(value, dict) and "labels" in value:
            spans.setdefault(name, []).append(value)
        elif isinstance(value, dict) and isinstance(choices := value.get("choices"), list):
            columns[name] = choices[0] if len(choices) == 1 else choices
    # A column of the data that has a control's name is the label from before the annotation.
    return record._replace(values={**record.values["data"], "data": record.values["data"], **columns, **spans})


def _prodigy(record: Record, skipped: Counter[str]) -> Record | None:
    if record.values.get("answer") not in ("reject", "ignore"):
        return record
    skipped["rejected or ignored by the annotator"] += 1
    return None


def _label_studio_table(record: Record, skipped: Counter[str]) -> Record | None:
    is_cancelled = str(cell(record.values, "was_cancelled")).lower() == "true"
    if is_cancelled or (any(record.values.values()) and cell(record.values, "annotation_id") in (None, "")):
        skipped["without a label"] += 1
        return None
    return record


def unwrapper(sample: Sequence[Record]) -> Unwrap:
    """How to rewrite the records of a part, from its first records."""
    if all(map(_is_label_studio_task, sample)):
        results = [r for task in sample for a in _dicts(task.values["annotations"]) for r in _dicts(a.get("result"))]
        controls = [str(r.get("from_name", "label")) for r in results if r.get("type") in (None, "labels", "choices")]
        return partial(_label_studio, controls=list(dict.fromkeys(controls)))
    if any("_task_hash" in record.values or holds_spans(record.values.get("spans")) for record in sample):
        return _prodigy
    if any(cell(r.values, "annotation_id") and any(map(holds_spans, r.values.values())) for r in sample):
        return _label_studio_table
    return lambda record, skipped: record
