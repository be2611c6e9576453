"""`pcgmlm predict`: a classifier's answer for each record. It imports torch only for a model that needs it."""

import queue
import sys
import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from pcgmlm_runtime.answers import Answer
from pcgmlm_runtime.encoding import GROUP_TEXTS, in_groups

from ..errors import UsageError
from ..finetuning.predictors import open_predictor, unknown_warnings
from ..options.classifiers import PredictOptions
from ..readers.labelled.examples import Fields, Row, naming_lines, read_inputs, read_piped_inputs
from ..readers.labelled.layout import Hints
from ..readers.sources import PipedPart, file_parts
from ..utils.display import describe
from ..utils.paths import STANDARD_INPUT, InMemory, Paths, as_list

if TYPE_CHECKING:
    from ..calls import Data, ModelLike


def _as_they_come(rows: Iterable[Row]) -> Iterator[list[Row]]:
    """Yield all rows that have come since the last group. One line is answered at once, and a flood in batches."""
    arrived: queue.Queue[Row | Exception | None] = queue.Queue(GROUP_TEXTS)

    def read() -> None:
        try:
            for row in rows:
                arrived.put(row)
            arrived.put(None)
        except Exception as error:  # it is raised in the calling thread
            arrived.put(error)

    threading.Thread(target=read, daemon=True).start()
    while True:
        items = [arrived.get()]
        with suppress(queue.Empty):
            while len(items) < GROUP_TEXTS:
                items.append(arrived.get_nowait())
        yield [item for item in items if isinstance(item, tuple)]
        if isinstance(items[-1], Exception):
            raise items[-1]
        if items[-1] is None:
            return


def _with_fields(answer: Answer, fields: Fields) -> dict[str, Any]:
    """A field that has the name of one of the answer's keys gets `input_` in front."""
    renamed = {}
    for name, value in fields.items():
        if str(name).casefold() in answer:
            while name in fields or name in renamed:
                name = f"input_{name}"
        renamed[name] = value
    return {**renamed, **answer}


def stream_predictions(model: object, files: Paths | InMemory, **options: object) -> Iterator[dict[str, Any]]:
    """What `predict` returns, one answer at a time, in memory that does not grow with the input."""
    if options.get("label_column"):
        raise UsageError("predict reads no labels; to score against them, run `pcgmlm eval`")
    settings = PredictOptions.of(options)
    read = settings.read
    predictor, counts = (
        open_predictor(model, **settings.predictor_options(), prompt_name=settings.prompt_name),
        Counter[str](),
    )
    hints, columns = (
        Hints.of_model(predictor.settings, predictor.splitter),
        (read.text_column, settings.text_pair_column),
    )
    if as_list(files) == [STANDARD_INPUT]:
        groups = _as_they_come(read_piped_inputs(PipedPart(read), *columns, hints))
    else:
        rows = read_inputs(file_parts(files, read), *columns, hints, counts)
        groups = in_groups(rows, lambda row: len(row[0].text) + len(row[0].pair or ""))
    for group in groups:
        with naming_lines(examples := [example for example, _ in group]):
            answers = predictor.answers([each.as_input() for each in examples], settings.all_scores, counts)
        yield from map(_with_fields, answers, (fields for _, fields in group))
    for warning in unknown_warnings(counts):
        print(f"warning: {warning}", file=sys.stderr)
    if +counts:
        print(f"warning: skipped {describe(counts)}", file=sys.stderr)


def predict(model: "ModelLike", files: "Paths | Data", **options: object) -> list[dict[str, Any]]:
    """Run `pcgmlm predict`: a classifier's or a tagger's answer for each record, or an embedder's vector.

    Each call loads the model. To load it once, use `pcgmlm_runtime.Predictor`.

    Args:
        model: a classifier's directory, its name on the Hub, a model object or the result of `finetune`.
        files: files, folders, globs, `save_to_disk` directories, or data in memory. The strings in a list are texts.
        **options: the command's flags, such as `text_column`, `all_scores` or `truncate`.

    Returns:
        One dict for each record, in order, empty records too. It has the record's own fields, and then `label` and
        `score`, `labels`, `score`, `entities` or `vector`, depending on the model's task.

    Examples:
        >>> predict("finetuned", "new.csv")[0]
        {'id': '17', 'text': 'A fine film.', 'label': 'pos', 'score': 0.97}
    """
    from ..calls import as_data, open_models, restoring_process_state

    with restoring_process_state():
        (source,), data = open_models([model], options), as_data(files)
        return list(stream_predictions(source, data, **options))
