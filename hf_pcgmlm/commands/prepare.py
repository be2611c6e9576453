"""`pcgmlm prepare`: train the tokenizer, tokenize and pack the text, and stop."""

import math
import shutil
from pathlib import Path

from pcgmlm_runtime.files import Source

from ..config.options import NEW_TOKENIZER_OPTIONS, PREPARE_OPTIONS, PRETRAIN_OPTIONS, seconds_in, suggestion
from ..config.prepared import CONSUMED, MANIFEST, Manifest
from ..config.resolve import PretrainConfig, Sources
from ..config.resume import recordable
from ..data.corpus.prepare import CorpusSummary
from ..errors import UsageError
from ..utils.atomic import check_unused, model_directory
from ..utils.paths import Paths, as_list, file_digest, without_root
from .budget.choose_model import choose_model, count_characters
from .common.arguments import checked_arguments
from .common.objects import Data, as_options, restoring_process_state
from .pretrain.config import check_pretraining, resolve_pretraining
from .pretrain.dataset import PretrainingData, find_parts
from .pretrain.plan import choose_tokenizer


class PreparedSummary(CorpusSummary):
    output_dir: str


def _manifest(config: PretrainConfig, data: PretrainingData, characters: float, folder: Path) -> Manifest:
    values, given, model = recordable(config.values), config.sources.user, config.model
    made = {name: values[name] for name in NEW_TOKENIZER_OPTIONS if name in values}
    for_model = made if model.model_name_or_path else {}  # `train` then takes the stored tokenizer like any other
    settled = {
        **vars(config.sequence),
        "validation_split_percentage": config.run.validation_split_percentage,
        "streaming": False,
        "train_weights": config.data.train_weights,
        **({} if for_model else made),
    }
    tokenizer = "given" if model.adds_words or for_model else "model" if model.model_name_or_path else "trained"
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
    options = as_options(options | named)
    if unknown := [name for name in options if name not in PREPARE_OPTIONS]:
        raise UsageError(f"prepare has no option {unknown[0]!r}{suggestion(unknown[0], PREPARE_OPTIONS)}")
    target = Path(as_list(output_dir)[0])
    check_unused(target, "choose another --output_dir", MANIFEST)
    if not {"train_file", "dataset_name"} & options.keys():
        raise UsageError("prepare needs text; give it with --train_file or --dataset_name")
    sources = Sources.read("train", {**options, "dry_run": True, "streaming": False}, PRETRAIN_OPTIONS)
    if sources.prepared:
        raise UsageError(f"{sources.prepared.path} is prepared already")
    config = resolve_pretraining(sources)
    args = checked_arguments(config)
    check_pretraining(config, args)
    parts = find_parts(config, args)
    if config.data.budget:
        config, _ = choose_model(config, args, parts[0], seconds_in(config.data.budget))
    config = choose_tokenizer(config, parts[0])
    data = PretrainingData(config, args, parts)

    with model_directory(target, MANIFEST) as staged:
        shutil.copytree(data.corpus.folder, staged, dirs_exist_ok=True)
        if config.model.tokenizer_source:
            data.tokenizer.save_pretrained(staged / "tokenizer")
        _manifest(config, data, count_characters(config, parts[0]), staged).write(staged)
    return {**data.summary, "output_dir": str(target)}
