"""A classifier's answer for each record of some files: what `pcgmlm predict` runs. It imports nothing slow."""

import queue
import sys
import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from pcgmlm_runtime.answers import Answer
from pcgmlm_runtime.encoding import GROUP_TEXTS, in_groups

from ..config.options import PREDICT_OPTIONS, PredictOptions, build, check_known
from ..config.reading import ReadOptions
from ..data.labelled.examples import naming_lines
from ..data.labelled.inputs import Fields, Row, read_inputs, read_piped_inputs
from ..data.labelled.layout import Hints
from ..data.reading.piped import PipedPart
from ..data.reading.sources import file_parts
from ..errors import UsageError
from ..utils.display import describe
from ..utils.paths import STANDARD_INPUT, InMemory, Paths, as_list
from .common.predictors import open_predictor, unknown_warnings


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
    check_known(options, *PREDICT_OPTIONS)
    settings, read = build(options, PredictOptions), build(options, ReadOptions)
    predictor, counts = open_predictor(model, **settings.predictor_options()), Counter[str]()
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
