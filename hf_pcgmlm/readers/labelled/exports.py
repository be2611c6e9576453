"""Records with a known tool's signature: rewritten with a plain column for the text and the labels, or refused."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial

from ...errors import UsageError
from ..columns import cell, column_names
from ..lines import Record
from .cells import label_spelling, parsed
from .tags import holds_spans

_ARGILLA_ANSWER = re.compile(r"[^.]+\.(responses|suggestion)")
_ARGILLA_COLUMN = re.compile(r"[^.]+\.(responses|suggestion)(\..*)?|_server_id|status|fields|responses|suggestions")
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
        chosen = record.values.get("accept")  # the options that the annotator chose, where the task offered some
        if isinstance(chosen, list) and "options" in record.values and not record.values.get("spans"):
            return record._replace(values={**record.values, "label": chosen[0] if len(chosen) == 1 else chosen})
        return record
    skipped["rejected or ignored by the annotator"] += 1
    return None


def _is_binary_task(record: Record) -> bool:
    values = record.values
    return isinstance(values.get("label"), str) and "answer" in values and not {"spans", "accept"} & values.keys()


def _prodigy_binary(record: Record, skipped: Counter[str], label: str) -> Record | None:
    """In a binary task, the annotator accepts or rejects one label. A rejection is an example of its absence."""
    if not record.values:  # an empty line
        return record
    answer, own = record.values.get("answer"), str(record.values.get("label"))
    if label_spelling(own) != label_spelling(label):
        raise UsageError(
            f"{record.where}: Prodigy's binary answers are about both {label!r} and {own!r}, "
            "and a rejection does not say which class is right; export each label's answers to a file of its own"
        )
    if answer not in ("accept", "reject"):
        skipped["ignored by the annotator"] += 1
        return None
    return record._replace(values={**record.values, "label": label if answer == "accept" else f"NOT_{label}"})


def _argilla(record: Record, skipped: Counter[str], questions: Sequence[str]) -> Record | None:
    """A record's fields, and each question's last submitted response. A model's suggestions are left out."""
    values = record.values
    found = {name: value for name, value in values.items() if not _ARGILLA_COLUMN.fullmatch(name)}
    found |= values["fields"] if isinstance(values.get("fields"), dict) else {}
    for question in questions:
        answers = _argilla_answers(values, question)
        skipped["further annotations of a text"] += max(0, len(answers) - 1)
        found[f"{question}.responses"] = answers[-1] if answers else None
    if all(found[f"{question}.responses"] is None for question in questions):
        skipped["without a label"] += 1
        return None
    return record._replace(values=found)


def _argilla_answers(values: dict, question: str) -> list[object]:
    if isinstance(nested := values.get("responses"), dict):
        responses = _dicts(nested.get(question))
        return [each.get("value") for each in responses if each.get("status") in (None, "submitted")]
    answers, statuses = (parsed(values.get(f"{question}.responses{ending}")) for ending in ("", ".status"))
    if not isinstance(answers, list):
        return []
    statuses = statuses if isinstance(statuses, list) else ["submitted"] * len(answers)
    return [answer for answer, status in zip(answers, statuses, strict=False) if status == "submitted"]


def _argilla_questions(sample: Sequence[Record]) -> list[str]:
    """Return the questions of Argilla's export, flat or nested. A suggestion counts, as its answers may come later."""
    names = [name.partition(".")[0] for name in column_names(sample) if _ARGILLA_ANSWER.fullmatch(name)]
    for record in (record for record in sample if "_server_id" in record.values):
        for answers in (record.values.get("responses"), record.values.get("suggestions")):
            names += answers if isinstance(answers, dict) else []
    return list(dict.fromkeys(names))


def _is_question_answering(record: Record) -> bool:
    """SQuAD's own layout, and the flat one of `datasets`."""
    is_nested = any("qas" in paragraph for paragraph in _dicts(record.values.get("paragraphs")))
    return is_nested or ("question" in record.values and "answer_start" in str(record.values.get("answers")))


def _label_studio_table(record: Record, skipped: Counter[str]) -> Record | None:
    is_cancelled = str(cell(record.values, "was_cancelled")).lower() == "true"
    if is_cancelled or (any(record.values.values()) and cell(record.values, "annotation_id") in (None, "")):
        skipped["without a label"] += 1
        return None
    return record


def unwrapper(sample: Sequence[Record], wanted_labels: Sequence[str] = ()) -> Unwrap:
    """How to rewrite the records of a part, from its first records and the label columns that the user has named."""
    if not wanted_labels and any(map(_is_question_answering, sample)):
        raise UsageError(f"{sample[0].where}: this is SQuAD's format, and finetune does not train question answering")
    if (questions := _argilla_questions(sample)) and not any(name.endswith(".suggestion") for name in wanted_labels):
        return partial(_argilla, questions=questions)
    if all(map(_is_label_studio_task, sample)):
        results = [r for task in sample for a in _dicts(task.values["annotations"]) for r in _dicts(a.get("result"))]
        controls = [str(r.get("from_name", "label")) for r in results if r.get("type") in (None, "labels", "choices")]
        return partial(_label_studio, controls=list(dict.fromkeys(controls)))
    if all("_task_hash" in record.values and _is_binary_task(record) for record in sample):
        return partial(_prodigy_binary, label=Counter(each.values["label"] for each in sample).most_common(1)[0][0])
    if any("_task_hash" in record.values or holds_spans(record.values.get("spans")) for record in sample):
        return _prodigy
    if any(cell(r.values, "annotation_id") and any(map(holds_spans, r.values.values())) for r in sample):
        return _label_studio_table
    return lambda record, skipped: record
