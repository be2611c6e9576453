"""What FSDP needs beyond what accelerate does by itself."""

from typing import Any

_GETTERS = ("get_input_embeddings", "get_output_embeddings")


def keep_tied_tensors_together(accelerator: Any, model: Any) -> None:
    """accelerate shards the word table and the decoder as a unit of their own, and the head's bias would be in two.

    So it is not shown them, and they stay with the head in the root unit.
    """
    prepare = accelerator.prepare

    def prepare_unseen(*args: Any, **kwargs: Any) -> Any:
        vars(model).update(dict.fromkeys(_GETTERS, lambda: None))
        try:
            return prepare(*args, **kwargs)
        finally:
            for name in _GETTERS:
                del vars(model)[name]

    accelerator.prepare = prepare_unseen
