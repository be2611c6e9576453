"""What `pretrain` and `finetune` return."""

from typing import Any


class RunResult(dict[str, Any]):
    """What `--json` prints: the summary of the data, the `plan`, the `output_dir`, and each metric under its name."""
