"""Each command's arguments, and the flags and examples of its short help."""

import time

from ..options.base import ReadOptions
from ..options.classifiers import (
    EXPORT_FORMATS,
    NOT_FOR_DISTILL,
    ClassifyOptions,
    CompareOptions,
    DistillOptions,
    FinetuneOptions,
    PredictOptions,
)
from ..options.pretraining import PREPARE_OPTIONS, EvalOptions, InspectTokenizerOptions, PretrainOptions, PreviewOptions
from .parser import Parser

_TRAIN_FLAGS = {
    "train_file": "Files, folders or globs of text, CSV, JSON or Parquet. By default, built-in English.",
    "budget": None,
    "validation_file": "The validation set. By default, 5% of the training text.",
    "text_column": None,
    "output_dir": "Where the model, its tokenizer and its card go. By default ckpt.",
    "model_name_or_path": None,
    "size": None,
    "objective": None,
    "tokenizer_type": None,
    "vocab_size": "The size of a new vocabulary (4,000 for a tiny model), or the size to trim a pretrained one to.",
    "max_seq_length": None,
    "max_steps": "By default 3 epochs, or for a new model on a small text about 2,000 steps.",
    "per_device_train_batch_size": "Sequences per step. By default 32, or 8 for a pretrained model.",
    "learning_rate": "By default it is chosen from the model's size.",
    "mlm_probability": None,
    "whole_word_mask": None,
    "seed": "Decides the weights, the masks and the order of the data. By default 42.",
    "resume_from_checkpoint": "true continues the run in output_dir, and needs no other flag.",
    "dry_run": None,
}
_TRAIN_EXAMPLES = (
    "--train_file corpus.txt --budget 10m",
    "--train_file domain.jsonl --model_name_or_path google-bert/bert-base-uncased",
    "--output_dir ckpt --resume_from_checkpoint true",
)


def train(parser: Parser) -> None:
    parser.set_defaults(started=time.monotonic())  # the slow imports count against a budget
    parser.add_options_file()
    parser.add_options(PretrainOptions)
    parser.add_trainer_flags()
    parser.shorten_help(_TRAIN_FLAGS, _TRAIN_EXAMPLES)


def prepare(parser: Parser) -> None:
    parser.add_argument("--output_dir", "--output-dir", required=True, help="The folder to write; new or empty.")
    parser.add_argument("--budget", help="Choose the tokenizer that `train --budget` would choose on this machine.")
    parser.add_options(PretrainOptions, only=PREPARE_OPTIONS)


def fill(parser: Parser) -> None:
    parser.add_argument("model", help="A directory, or a name on the Hub.")
    parser.add_argument("text", help="A text with one or more [MASK].")
    parser.add_argument("--top_k", "--top-k", type=int, default=5, help="Candidates for each mask. By default 5.")


def tokenizer(parser: Parser) -> None:
    parser.add_argument("files", nargs="+", help="Files, folders, globs or save_to_disk directories.")
    parser.add_options(InspectTokenizerOptions)


def mask(parser: Parser) -> None:
    parser.add_argument("tokenizer", help="A directory, or a name on the Hub.")
    parser.add_argument("text", nargs="+", help="Texts, or files.")
    parser.add_argument(
        "--color", default="auto", help="always, never, or auto: on a terminal, unless NO_COLOR is set."
    )
    parser.add_options(PreviewOptions)


def evaluate(parser: Parser) -> None:
    parser.add_argument("model", help="A directory, or a name on the Hub.")
    parser.add_argument("files", nargs="+", help="Files, folders, globs or save_to_disk directories.")
    parser.add_options(EvalOptions, ClassifyOptions)


def score(parser: Parser) -> None:
    parser.add_argument("model", help="A directory, or a name on the Hub.")
    parser.add_argument("text", nargs="+", help="Texts, or files whose documents are scored one by one.")
    parser.add_argument(
        "--within_word",
        "--within-word",
        action="store_true",
        help="With each token, also mask the later tokens of its word.",
    )
    parser.add_argument(
        "--batch_size", "--batch-size", type=int, default=32, help="Masked copies per batch. By default 32."
    )
    parser.add_argument("--pairs", action="store_true", help="The files hold sentence_good and sentence_bad.")
    parser.add_options(ReadOptions)


_FINETUNE_FLAGS = {
    "train_file": "Labelled CSV, JSON, Parquet, CoNLL or fastText files, or an annotation tool's export.",
    "validation_file": "The validation set. By default, 5% of the training examples, if that makes at least 100.",
    "test_file": None,
    "text_column": "The column that holds the text. Needed only if several columns could.",
    "text_pair_column": None,
    "label_column": None,
    "problem_type": None,
    "max_seq_length": None,
    "truncate": None,
    "output_dir": "Where the model, its tokenizer and its card go. By default finetuned.",
    "num_train_epochs": "By default, more epochs for fewer examples and for a smaller model.",
    "budget": None,
    "per_device_train_batch_size": "Examples per step. By default 32, or fewer of long texts.",
    "learning_rate": "By default it is chosen from the model's size.",
    "dropout": None,
    "dry_run": "Show what was understood of the data, and stop.",
    "seed": "By default 42.",
    "resume_from_checkpoint": "true continues the run in output_dir, and needs no other flag.",
}
_FINETUNE_EXAMPLES = (
    "ckpt --train_file reviews.csv",
    "ckpt --train_file train.conllu --validation_file dev.conllu",
    "ckpt --train_file pairs.jsonl --text_column premise --text_pair_column hypothesis",
)


def finetune(parser: Parser) -> None:
    parser.set_defaults(started=time.monotonic())  # the slow imports count against a budget
    parser.add_argument("model", help="A directory, or a name on the Hub.")
    parser.add_options_file()
    parser.add_options(FinetuneOptions)
    parser.add_trainer_flags()
    parser.shorten_help(_FINETUNE_FLAGS, _FINETUNE_EXAMPLES)


_DISTILL_FLAGS = {
    "unlabelled_file": None,
    "unlabelled_column": None,
    "budget": None,
    "train_file": "Labelled examples. The student learns them, and so does a teacher that has no head for the task.",
    "labels": None,
    "test_file": "Labelled examples on which to score the teacher and the student. They are never learnt.",
    "validation_file": "More examples to score on, which are reported apart from those of test_file.",
    "student": None,
    "size": None,
    "output_dir": "Where the student, its tokenizer and its card go. By default distilled.",
    "seed": "By default 42.",
}
_DISTILL_EXAMPLES = (
    "sentence-transformers/all-MiniLM-L6-v2 --train_file few.csv --unlabelled_file texts.txt --budget 5m",
    "sentence-transformers/all-MiniLM-L6-v2 --labels billing,delivery,login --unlabelled_file texts.txt",
    "dslim/bert-base-NER --unlabelled_file news.txt --budget 1h",
    "finetuned --unlabelled_file corpus.jsonl --train_file train.conll --test_file dev.conll",
)


def distill(parser: Parser) -> None:
    parser.set_defaults(started=time.monotonic())  # the slow imports count against the budget
    parser.add_argument(
        "teacher",
        help="A classifier, a tagger, an embedder or a pretrained encoder: a directory, or a name on the Hub.",
    )
    parser.add_options_file()
    parser.add_options(DistillOptions, only=set(DistillOptions.names()).difference(NOT_FOR_DISTILL))
    parser.add_trainer_flags()
    parser.shorten_help(_DISTILL_FLAGS, _DISTILL_EXAMPLES)


_COMPARE_FLAGS = {
    "train_file": "Labelled data, as finetune takes it.",
    "validation_file": "The validation set. By default, 5% of the training examples.",
    "test_file": "Report the scores on this set. The validation set then only makes choices.",
    "seeds": None,
    "no_control": "Leave out the control: the first model's architecture and tokenizer, with fresh weights.",
    "learning_rate": None,
    "train_samples": None,
    "num_train_epochs": "By default, more epochs for fewer examples and for a smaller model.",
    "metric_for_best_model": "What the models are ranked by. By default entity F1, macro F1 or Pearson's correlation.",
    "output_dir": None,
    "overwrite_output_dir": None,
}
_COMPARE_EXAMPLES = (
    "ckpt google/bert_uncased_L-2_H-128_A-2 --train_file train.conll --validation_file dev.conll",
    "ckpt other --train_file train.csv --test_file test.csv --learning_rate default 1e-4 1e-3",
    "ckpt other --train_file train.csv --train_samples 100 1000 all --max_steps 300",
)


def compare(parser: Parser) -> None:
    parser.add_argument("models", nargs="+", help="Directories, or names on the Hub. Each is compared with the first.")
    parser.add_options(CompareOptions, FinetuneOptions)
    parser.add_trainer_flags()
    parser.shorten_help(_COMPARE_FLAGS, _COMPARE_EXAMPLES)


def predict(parser: Parser) -> None:
    parser.add_argument("model", help="A classifier's or an embedder's directory, or its name on the Hub.")
    parser.add_argument(
        "files", nargs="+", help="Files, folders or globs, or - for standard input. Lines are texts; see --file_format."
    )
    parser.add_options(PredictOptions)


def export(parser: Parser) -> None:
    parser.add_argument("model", help="A masked LM, an encoder or a classifier.")
    parser.add_argument("directory", help="Where to write it.")
    parser.add_argument("--overwrite", action="store_true", help="Replace a model that is there.")
    parser.add_argument(
        "--format",
        choices=EXPORT_FORMATS,
        default=EXPORT_FORMATS[0],
        help="transformers (the default), onnx, or wheel: a package that installs without torch.",
    )
    parser.add_argument("--name", help="What a wheel's package is called. By default, as the model's folder.")
    parser.add_argument("--package_version", default="1.0.0", help="A wheel's version. By default 1.0.0.")
    parser.add_argument(
        "--backend",
        default="onnx",
        help="What runs a wheel's model: onnx (the default), or kernels (faster, but needs Numba).",
    )
    parser.add_argument(
        "--int8", action="store_true", help="Quantize the ONNX model. Layers that would lose too much stay in float32."
    )
    parser.add_argument("--check_file", help="Your own texts, to check int8 on. By default, built-in English.")
