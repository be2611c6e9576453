"""Have a released version pickle its objects with `torch.save`: `write_pickles.py FILE`.

Run it with that version first on `PYTHONPATH`. The file holds each object beside the answer that it gave.
"""

import sys

import torch
import transformers

import hf_pcgmlm

IDS = torch.tensor([[2, 5, 4, 7, 8, 3], [2, 9, 4, 3, 0, 0]])
SHAPE = {"vocab_size": 12, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
SHAPE |= {"max_position_embeddings": 8, "pad_token_id": 0, "initializer_range": 0.5}


def answer(thing):
    if isinstance(thing, hf_pcgmlm.PCG32):
        return torch.tensor([thing.state % 2**63, thing.inc])
    if not isinstance(thing, torch.nn.Module):
        thing.set_epoch(1)
        return thing([[2, *range(5, 12), 3]])["input_ids"]
    real = (IDS != 0).long()
    if isinstance(thing, hf_pcgmlm.BertForMLM):
        return thing.eval()(IDS, attn_mask=real)[0][0].detach()
    inputs = {"input_ids": IDS, "attention_mask": real}
    if "MultipleChoice" in type(thing).__name__:
        inputs = {name: value[None] for name, value in inputs.items()}
    if type(thing) is transformers.BertForMaskedLM:  # the fast path runs in training mode only
        return thing.train()(**inputs, labels=IDS.where(IDS > 4, -100)).loss.detach()
    return thing.eval()(**inputs)[0][0].detach()


def public_objects():
    objects = {"BertForMLM": hf_pcgmlm.BertForMLM(hf_pcgmlm.BertConfig(12, 8, 8, 2, 1, 8)), "PCG32": hf_pcgmlm.PCG32(7)}
    for name in hf_pcgmlm.__all__:
        if name.startswith("PCGModernBert"):
            roles = {f"{role}_token_id": 2 for role in ("bos", "eos", "cls", "sep")}
            objects[name] = getattr(hf_pcgmlm, name)(transformers.ModernBertConfig(**SHAPE, **roles))
        elif name.startswith(("PCGBertFor", "PCGBertModel", "PCGElectra")):
            objects[name] = getattr(hf_pcgmlm, name)(hf_pcgmlm.PCGBertConfig(**SHAPE))
    config = transformers.BertConfig(**SHAPE, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    objects["speed_up"] = hf_pcgmlm.speed_up(transformers.BertForMaskedLM(config))
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefg"]
    tokenizer = transformers.BertTokenizer(vocab={token: number for number, token in enumerate(tokens)})
    objects["PCGMLMCollator"] = hf_pcgmlm.PCGMLMCollator(tokenizer, mlm_probability=0.5, seed=3)
    return objects


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.save({name: (thing, answer(thing)) for name, thing in public_objects().items()}, sys.argv[1])
