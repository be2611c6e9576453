"""`pcgmlm prepare`: train the tokenizer, tokenize and pack the text, and stop."""

import math
import shutil
from pathlib import Path

from pcgmlm_runtime.files import Source

from ..calls import Data, as_options, restoring_process_state
from ..data.corpus.prepare import CorpusSummary
from ..errors import UsageError
from ..options.base import Values, suggestion
from ..options.prepared import CONSUMED, MANIFEST, NEW_TOKENIZER_OPTIONS, Manifest
from ..options.pretraining import PREPARE_OPTIONS, PretrainOptions, SequenceOptions
from ..options.record import recordable
from ..pretraining.config import InitialCheckpoints
from ..pretraining.data import PretrainingData
from ..pretraining.sizing import count_characters, prepare_text
from ..training.run import Run
from ..utils.atomic import check_unused, model_directory
from ..utils.paths import Paths, as_list, file_digest, without_root


class PreparedSummary(CorpusSummary):
    output_dir: str


def _manifest(
    options: PretrainOptions, given: Values, data: PretrainingData, characters: float, folder: Path
) -> Manifest:
    values = recordable(options.as_dict())
    made = {name: values[name] for name in NEW_TOKENIZER_OPTIONS if name in values}
    for_model = made if options.model_name_or_path else {}  # `train` then takes the stored tokenizer like any other
    settled = {
        **options.values_of(SequenceOptions),
        "validation_split_percentage": options.validation_split_percentage,
        "streaming": False,
        "train_weights": options.train_weights,
        **({} if for_model else made),
    }
    tokenizer = "model" if options.model_name_or_path else "trained"
    if options.adds_words or for_model:
        tokenizer = "given"
    train_names = data.train_names or list(map(str, data.train_parts))
    validation_names = data.validation_names or list(map(str, data.validation_parts))
    files = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}
    return Manifest(
        settled=recordable(settled),
        consumed={name: values[name] for name in CONSUMED if name in values} | for_model,
        suggested={name: values[name] for name in ("size", "objective", "model_name_or_path") if name in given},
        tokenizer=tokenizer,
        train_names=[without_root(name, train_names) for name in train_names],
        validation_names=[without_root(name, validation_names) for name in validation_names],
        characters=characters if characters < math.inf else None,
        file_sizes={name: path.stat().st_size for name, path in files.items()},
        sha256={name: file_digest(path) for name, path in files.items()},
    )


@restoring_process_state()
def prepare(
    *,
    output_dir: Source,
    train_file: Paths | None = None,
    train_dataset: Data | None = None,
    vocab_size: int | None = None,
    max_seq_length: int | None = None,
    **options: object,
) -> PreparedSummary:
    """Train the tokenizer, tokenize and pack the text, and write a folder that `pretrain` can train from alone.

    Args:
        output_dir: the folder to write. It must be new or empty.
        train_file: files, folders or globs of text.
        train_dataset: text in memory, instead of `train_file`.
        vocab_size: the size of the tokenizer to train.
        max_seq_length: the tokens per sequence, 128 by default.
        **options: any other flag of `pcgmlm prepare`, as a keyword.

    Returns:
        The summary of the corpus, and `output_dir`.

    Examples:
        >>> prepare(train_file="corpus.txt", vocab_size=8000, output_dir="prepared")
        >>> pretrain(train_file="prepared", budget="1h")
    """
    named = {
        "train_file": train_file,
        "train_dataset": train_dataset,
        "vocab_size": vocab_size,
        "max_seq_length": max_seq_length,
    }
    given = as_options(options | named)
    if unknown := [name for name in given if name not in PREPARE_OPTIONS]:
        raise UsageError(f"prepare has no option {unknown[0]!r}{suggestion(unknown[0], PREPARE_OPTIONS)}")
    target = Path(as_list(output_dir)[0])
    check_unused(target, "choose another --output_dir", MANIFEST)
    if not {"train_file", "dataset_name"} & given.keys():
        raise UsageError("prepare needs text; give it with --train_file or --dataset_name")
    run = Run(PretrainOptions.of({**given, "dry_run": True, "streaming": False}))
    if run.options.prepared:
        raise UsageError(f"{run.options.prepared.path} is prepared already")
    data, _ = prepare_text(run, InitialCheckpoints.open(run.options))

    with model_directory(target, MANIFEST) as staged:
        shutil.copytree(data.corpus.folder, staged, dirs_exist_ok=True)
        if run.options.tokenizer_source:
            data.tokenizer.save_pretrained(staged / "tokenizer")
        _manifest(run.options, given, data, count_characters(run.options, data.train_parts), staged).write(staged)
    return {**data.summary, "output_dir": str(target)}
