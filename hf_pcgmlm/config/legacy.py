"""What a resume from an older checkpoint needs."""

from .options import Values
from .trainer_options import DEFAULT_OPTIMIZER

FORMAT_1_INIT = "normal"


def format_1_defaults(command: str, defaults: Values, on_builtin_corpus: bool) -> Values:
    """Change today's `defaults` to those of a run with a format 1 record, which holds no options."""
    if command == "finetune":
        return {**defaults, "learning_rate": 5e-5}
    changed = {**defaults, "optim": DEFAULT_OPTIMIZER, "weight_decay": 0.01, "warmup_steps": 0.1}
    changed |= {"mlm_probability": None, "eval_mlm_probability": None, "dropout": None}
    changed |= {"decay_share": 0.3} if "init" in defaults else {"decay_share": None, "learning_rate": 5e-5}
    if "tokenizer_type" in defaults:
        changed |= {"strip_accents": defaults["do_lower_case"], "word_rule": None}
    if on_builtin_corpus and "init" in defaults:
        changed |= {"per_device_train_batch_size": 32, "max_seq_length": 32, "mlm_probability": 0.3}
        changed |= {"max_steps": 2800} if "max_steps" in defaults else {}
    return changed


def migrated_plan(plan: Values) -> Values:
    """Return a plan of any record format as today's. Format 2 kept a run's state among its options."""
    moved = {name: value for name, value in plan["options"].items() if name in ("budget_overhead", "warmup_share")}

    def without_them(values: Values) -> Values:
        return {name: x for name, x in values.items() if name not in moved and (name, x) != ("save_as", "pcg")}

    return {"state": moved, **plan, "flags": without_them(plan["flags"]), "options": without_them(plan["options"])}
