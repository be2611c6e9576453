"""Why an encoder reads both ways: sentences whose masked word is decided by the word on its right."""

import torch
from torch import Tensor

from hf_pcgmlm import PCGBertConfig, PCGBertForMaskedLM

CHOICES, LENGTH, MASK = 8, 8, 1
ANSWERS, CUES, FILLERS = 2, 2 + CHOICES, 2 + 2 * CHOICES  # the first id of each kind of word


def sentences(count: int) -> tuple[Tensor, Tensor]:
    """Random fillers; somewhere a mask token, and after it the cue that gives the answer away."""
    ids = torch.randint(FILLERS, FILLERS + 20, (count, LENGTH))
    labels = torch.full_like(ids, -100)
    each, at, choice = torch.arange(count), torch.randint(LENGTH - 1, (count,)), torch.randint(CHOICES, (count,))
    ids[each, at], ids[each, at + 1], labels[each, at] = MASK, CUES + choice, ANSWERS + choice
    return ids, labels


def accuracy(visible: Tensor) -> float:
    """Train a small encoder in which position i may read position j where visible[i, j]."""
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}
    model = PCGBertForMaskedLM(PCGBertConfig(FILLERS + 20, initializer_range=0.1, **sizes))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for _ in range(300):
        ids, labels = sentences(64)
        model(ids, visible[None], labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    ids, labels = sentences(4000)
    guesses = model.eval()(ids, visible[None], logits_at=ids == MASK).logits.argmax(-1)
    return (guesses == labels[ids == MASK]).float().mean().item()


torch.manual_seed(0)
everything = torch.ones(LENGTH, LENGTH)
print(f"both directions: {accuracy(everything):.1%}")
print(f"left only:       {accuracy(everything.tril()):.1%}")
print(f"chance:          {1 / CHOICES:.1%}")
