"""`predict` from Python, where the model and the data may be objects."""

from typing import Any

from ..utils.paths import Paths
from .common.objects import Data, Model, as_data, as_models, restoring_process_state
from .predict_records import stream_predictions


@restoring_process_state()
def predict(model: Model, files: Paths | Data, **options: object) -> list[dict[str, Any]]:
    """Run `pcgmlm predict`: a classifier's or a tagger's answer for each record.

    Each call loads the model. To load it once, use `pcgmlm_runtime.Predictor`.

    Args:
        model: a classifier's directory, its name on the Hub, a model object or the result of `finetune`.
        files: files, folders, globs, `save_to_disk` directories, or data in memory. The strings in a list are texts.
        **options: the command's flags, such as `text_column`, `all_scores` or `truncate`.

    Returns:
        One dict for each record, in order, empty records too. It has the record's own fields, and then `label` and
        `score`, `labels`, `score` or `entities`, depending on the model's task.

    Examples:
        >>> predict("finetuned", "new.csv")[0]
        {'id': '17', 'text': 'A fine film.', 'label': 'pos', 'score': 0.97}
    """
    (source,), data = as_models([model], options), as_data(files)
    return list(stream_predictions(source, data, **options))
