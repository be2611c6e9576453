"""Running a `model.safetensors` on the CPU kernels."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from ..arrays import Packed
from ..errors import UsageError
from ..kernels.assistants import assisted
from ..kernels.checks import forward_kernels_work
from ..settings import TAGGING, task_of
from . import default_threads
from .encoders import Bert, ModernBert
from .layers import Weights

_GROUP_TOKENS = 384  # that go through all layers together, while their activations are in the cache
_FEWEST_TOKENS = 96  # that repay a thread of their own
_MOST_IMBALANCE = 1.25  # the longest group's share of the tokens, over an even share


def _groups(batch: Packed, count: int) -> list[Packed]:
    """Cut a batch between its sequences into at most `count` groups, with about as many tokens in each."""
    middles = (batch.offsets[:-1] + batch.offsets[1:]) / 2
    cuts = np.unique(np.searchsorted(middles, np.linspace(0, len(batch.ids), count + 1))).tolist()
    return [batch.part(first, end) for first, end in pairwise(cuts)]


class KernelBackend:
    """Gives logits or, without a head, the last hidden states. A sequence's are the same in any batch, bit for bit.

    Raises:
        UsageError: for a model that it cannot run.
    """

    def __init__(
        self,
        path: Path,
        config: Any,
        takes_type_ids: bool,
        threads: int | None = None,
        has_head: bool = True,
        precision: str | None = None,
    ) -> None:
        weights, encoder = (
            Weights(path, precision == "bfloat16"),
            ModernBert if config.model_type == "modernbert" else Bert,
        )
        if not forward_kernels_work():
            raise UsageError("the kernels do not work on this processor")
        try:
            if not has_head:
                weights.keep_only_encoder(encoder.prefix)
            self.model = encoder(weights, config, task_of(config) == TAGGING, has_head)
        except (AttributeError, LookupError, TypeError, ZeroDivisionError) as error:
            raise UsageError(f"its config.json is incomplete, or of transformers 4: {error}") from error
        if weights.unused or not self.model.layers or config.hidden_size % config.num_attention_heads:
            raise UsageError("its tensors are not those that its config.json describes")
        self.takes_type_ids, self.threads = takes_type_ids, threads or default_threads()

    def _run(self, threads: int, *groups: Packed) -> np.ndarray:
        with assisted(threads) as team:
            return np.concatenate([self.model(team, each) for each in groups])

    def __call__(self, batch: Packed) -> np.ndarray:
        """Give each thread groups of its own. Where they would be small or uneven, all share each operation."""
        batch, tokens = batch if self.takes_type_ids else Packed(batch.ids, batch.offsets), len(batch.ids)
        if len(batch) == 1:
            return self._run(self.threads, batch)
        if self.threads > 1 and tokens >= self.threads * _FEWEST_TOKENS:
            groups = _groups(batch, self.threads * -(-tokens // (self.threads * _GROUP_TOKENS)))
            if max(len(each.ids) for each in groups) * self.threads <= _MOST_IMBALANCE * tokens:
                with ThreadPoolExecutor(self.threads) as pool:
                    return np.concatenate(list(pool.map(partial(self._run, 1), groups)))
        return self._run(self.threads, *_groups(batch, -(-tokens // (self.threads * _GROUP_TOKENS))))
