"""Tensor names: the spellings in older transformers checkpoints, and their current forms."""

from collections import defaultdict

from torch import nn

_LEGACY = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}


def modern_name(name: str) -> str:
    for old, new in _LEGACY.items():
        if name.endswith(old):
            return name.removesuffix(old) + new
    return name


def complete_state_dict(module: nn.Module, state: dict, prefix: str = "", *_: object) -> None:
    """A `load_state_dict` pre-hook: rename `gamma` and `beta`, and give a tied tensor under each of its names."""
    aliases = defaultdict(list)
    for name, parameter in module.named_parameters(remove_duplicate=False):
        aliases[id(parameter)].append(prefix + name)
    own = {name for names in aliases.values() for name in names}
    for name in [name for name in state if name not in own and modern_name(name) in own]:
        state[modern_name(name)] = state.pop(name)
    for names in aliases.values():
        if present := [name for name in names if name in state]:
            for name in names:
                state.setdefault(name, state[present[0]])
