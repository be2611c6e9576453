"""What a resume from an older checkpoint needs. Record format 1 holds no options, so its defaults are kept here."""

from .options import Values

FORMAT_1_INIT = "normal"


def format_1_defaults(command: str, defaults: Values, on_builtin_corpus: bool) -> Values:
    """Today's `defaults`, changed to those that a run with a format 1 record began with."""
    if command == "finetune":
        return {**defaults, "learning_rate": 5e-5}
    changed = dict(defaults)
    if "tokenizer_type" in defaults:
        changed |= {"strip_accents": defaults["do_lower_case"], "word_rule": None}
    if on_builtin_corpus and "init" in defaults:
        changed |= {"per_device_train_batch_size": 32, "max_seq_length": 32}
        changed |= {"max_steps": 2800} if "max_steps" in defaults else {}
    return changed
