"""What earlier releases stored, turned into what today's code reads. No other file knows of a release.

Where a release behaved differently, its runs get an explicit option for that, which their later records keep.
The package imports this file first, so it imports nothing slow.
"""

import hashlib
import json
from importlib import import_module
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

from pcgmlm_runtime.files import read_json

from .options.base import Values, seconds_in
from .utils.paths import file_digest

# Resume records

_TAGGER_LENGTH_IN_0_4 = 128
_AS_UP_TO_0_3 = {
    "train": {"compose_characters": False, "interleave_streams": False},
    "finetune": {"examples_as_read": True, "dense_fingerprint": True, "keeps_small_split": True},
}


def _format_1_pretraining(given: Values) -> Values:
    is_new, is_masked_lm = "model_name_or_path" not in given, given.get("objective", "mlm") == "mlm"
    options: dict[str, object] = {"optim": "adamw_torch_fused", "weight_decay": 0.01, "warmup_steps": 0.1}
    options |= {"mlm_probability": None, "eval_mlm_probability": None, "dropout": None, "bf16": None}
    if not is_new:
        return options | {"decay_share": None, "learning_rate": 5e-5}
    options |= {"init": "normal", "decay_share": 0.3}
    if is_masked_lm and "config_name" not in given:
        options["model_type"] = "bert"
    if "tokenizer_name" not in given:
        lowers_case = given.get("do_lower_case", given.get("tokenizer_type", "wordpiece") in ("wordpiece", "unigram"))
        options |= {"strip_accents": lowers_case, "word_rule": None}
    if not given.keys() & {"train_file", "dataset_name"}:  # the built-in corpus
        options |= {"per_device_train_batch_size": 32, "max_seq_length": 32, "mlm_probability": 0.3}
        if "num_train_epochs" not in given:
            options["max_steps"] = 2800
    return options


def _format_1_finetuning(checkpoint: Path) -> Values:
    from pcgmlm_runtime.settings import max_sequence_length  # which imports NumPy

    config = SimpleNamespace(**read_json(checkpoint / "config.json"))
    options = {"learning_rate": 5e-5, "per_device_train_batch_size": 32, "num_train_epochs": 3.0}
    unused = ("dropout", "token_dropout", "standardize_labels", "class_balance", "bf16", "load_best_model_at_end")
    return (
        options | dict.fromkeys((*unused, "early_stopping_patience")) | {"max_seq_length": max_sequence_length(config)}
    )


def implied_options(record_format: int, command: str, given: Values, checkpoint: Path) -> Values | None:
    """Return the defaults of a run whose record lists no options, where they differ from today's.

    Format 1 listed none. In a later format such a record is of a user's own script, and the result is None.
    """
    if record_format > 1:
        return None
    defaults = _format_1_pretraining(given) if command == "train" else _format_1_finetuning(checkpoint)
    return {**defaults, **_AS_UP_TO_0_3.get(command, {})}


def _is_tagger(checkpoint: Path) -> bool:
    path = checkpoint / "config.json"
    return path.is_file() and "ForTokenClassification" in str(read_json(path).get("architectures"))


def migrated_plan(record_format: int, plan: Values, checkpoint: Path) -> Values:
    """Return the `plan` of a resume record of format 2 or later in today's format."""
    if record_format >= 4:
        return plan
    command, flags, options = plan["command"], dict(plan["flags"]), dict(plan["options"])
    state = dict(plan.get("state", {}))
    for name in ("budget_overhead", "warmup_share"):  # format 2 kept these among the options
        flags.pop(name, None)
        if name in options:
            state[name] = options.pop(name)
    for name, unset in (("save_as", "pcg"), ("max_steps", -1)):
        if options.get(name) == unset:
            del options[name]
            flags.pop(name, None)
    options.setdefault("logging_nan_inf_filter", False)

    recipe = state.pop("recipe", 1)  # it is absent up to release 0.3.0, and 2 in release 0.4.0
    if recipe == 1:
        options |= _AS_UP_TO_0_3.get(command, {})
    elif recipe == 2 and command == "train":
        options["interleave_streams"] = False
    if command == "finetune":
        options |= {"keeps_small_split": True, "passage_lengths": [128]}
    if recipe > 1 and command == "finetune" and "max_seq_length" not in flags and _is_tagger(checkpoint):
        options["max_seq_length"] = min(
            options["max_seq_length"], _TAGGER_LENGTH_IN_0_4
        )  # it recorded the model's length
    return {**plan, "flags": flags, "options": options, "state": state}


# Prepared folders and distillations


def migrated_manifest(manifest: Values) -> dict[str, Any]:
    """Return the description of a prepared folder. Release 0.3.0 wrote no checksums."""
    return {"sha256": {}, **manifest}


def migrated_progress(
    done: Values, new: Values, teacher: Any, given: Values, contents: list[str], output: Path
) -> dict[str, Any]:
    """Return the record of an unfinished distillation of release 0.4.0, which held one hash of its whole command.

    Args:
        done: that record.
        new: the record of a run that this call would start.
        teacher: the teacher's `Checkpoint`.
        given: this call's options, as JSON values.
        contents: a hash of each file of data.
        output: the run's folder.
    """
    from .options.record import last_checkpoint  # which imports this file

    def key(content: object) -> str:
        import torch
        import transformers

        versions = [2, "0.3.0", torch.__version__, transformers.__version__]  # that release gave this as its version
        return hashlib.sha256(json.dumps([versions, content], sort_keys=True).encode()).hexdigest()[:24]

    if teacher.is_folder:
        digest = key(
            {path.name: file_digest(path) for path in teacher.model_files() if path.parent == Path(teacher.name)}
        )
    else:
        digest = new["contents"]["the teacher"]
    if done.get("key") != key([digest, given, contents]):
        return {**done, **new, "is_another_command": True, "student": "pretrained_tokens" in done}
    folder = f"labels-{digest}-truncated" if given.get("truncate") else f"labels-{digest}"
    # Its labels and its pretrained student still serve. The student learns from them anew, and has the time for that.
    migrated = {**done, **new, "labels_folder": folder, "encodes_words_alone": True, "learns_again": True}
    migrated["seconds"] = min(done.get("seconds", 0.0), 0.6 * seconds_in(new["budget"]))
    migrated["teaches_states"] = teacher.description.kind.name == "TAGGER"
    pretrained = output / "pretrained"
    if student := pretrained if "pretrained_tokens" in done else last_checkpoint(pretrained):
        migrated["student"] = str(Path(student).relative_to(output))
    return migrated


def migrated_labels(tensors: dict[str, Any], labels: int, states_suffix: str) -> dict[str, Any]:
    """Return a cache of a teacher's outputs. In release 0.4.0, a tagger's states followed its logits in one tensor."""
    for key, both in list(tensors.items()):
        if both.ndim == 2 and both.shape[1] > labels and key != "axes" and not key.endswith(states_suffix):
            tensors[key], tensors[key + states_suffix] = both[:, :labels].float(), both[:, labels:]
    return tensors


# Pickles


# A pickle names each class by the module that held it when the pickle was written.
MOVED_MODULES = {
    "commands.common": "reports",
    "commands.common.result": "reports.result",
    "commands.run": "reports",
    "commands.run.result": "reports.result",
    "data.collator": "data.collators.mlm",
    "data.collators.seeding": "data.collators.base",
    "data.seeding": "data.collators.base",
    "data.span_collator": "data.collators.t5",
    "data.vocabulary": "data.tokenizing.vocabulary",
    "model.bert.reading_heads": "model.bert.models",
    "model.classifiers": "model.bert.models",
    "model.config": "model.bert.config",
    "model.electra": "model.bert.electra",
    "model.encoder": "model.bert.layers",
    "model.io": "model",
    "model.io.tensor_names": "model.base",
    "model.layers": "model.bert.layers",
    "model.names": "model.base",
    "model.plain": "model.bert.plain",
    "model.pretrained": "model.bert.models",
}


_PREFIX = f"{__package__}."


class MovedModules:
    """Import an old module path as an empty module that forwards attribute lookups to the new one."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        moved = name.startswith(_PREFIX) and name.removeprefix(_PREFIX) in MOVED_MODULES
        return ModuleSpec(name, self, is_package=True) if moved else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Let Python create the module."""

    def exec_module(self, module: ModuleType) -> None:
        current = import_module(_PREFIX + MOVED_MODULES[module.__name__.removeprefix(_PREFIX)])
        vars(module)["__getattr__"] = lambda name: getattr(current, name)


def under_old_name(module: Values, name: str) -> object:
    """Serve as the `__getattr__` of a module that holds a renamed class."""
    if (current := {"_FastForward": "FastForward"}.get(name)) not in module:
        raise AttributeError(f"module {module['__name__']!r} has no attribute {name!r}")
    return module[str(current)]
