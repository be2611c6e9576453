"""A hand-written loop whose masks and losses do not depend on the number of processes.

accelerate launch --config_file examples/accelerate/cpu.yaml examples/accelerate_loop.py MODEL TEXT_FILE
"""

import sys
import time
from pathlib import Path

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch.utils.data import DataLoader
from transformers import AutoTokenizer

from hf_pcgmlm import PCGBertForMaskedLM, PCGMLMCollator, save_bert

name, text_file = sys.argv[1:]
accelerator = Accelerator(cpu=not torch.accelerator.is_available())
set_seed(0, device_specific=True)  # for dropout; the masks and the order have seeds of their own

tok = AutoTokenizer.from_pretrained(name)
lines = [line for line in Path(text_file).read_text(encoding="utf-8").split("\n") if line.strip()]
encoded = tok(lines, max_length=64, truncation=True, return_overflowing_tokens=True)["input_ids"]
examples = [{"input_ids": ids, "mask_key": number} for number, ids in enumerate(encoded)]

collator = PCGMLMCollator(tok, seed=0)
model = PCGBertForMaskedLM.from_pretrained(name).train()
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=1e-4))

ranks, batch_size = accelerator.num_processes, 16
for epoch in range(2):
    collator.set_epoch(epoch)  # keyed mode
    order = torch.randperm(len(examples), generator=torch.Generator().manual_seed(epoch))
    steps = order.tensor_split(max(1, len(examples) // batch_size))
    own = [step[accelerator.process_index :: ranks].tolist() for step in steps]
    for batch in DataLoader(examples, batch_sampler=own, collate_fn=collator):
        batch = batch.to(accelerator.device)
        labels = accelerator.reduce((batch["labels"] != -100).sum(), "sum")
        loss = model(**batch, num_items_in_batch=labels).loss
        accelerator.backward(loss * ranks)  # DDP averages gradients, and this loss is already a share of the mean
        optimizer.step()
        optimizer.zero_grad()
    accelerator.print(f"epoch {epoch}: last loss {accelerator.reduce(loss.detach(), 'sum').item():.6f}")

if accelerator.is_main_process:
    save_bert(accelerator.unwrap_model(model), "looped")
    tok.save_pretrained("looped")
accelerator.end_training()
time.sleep(0.2)  # gloo's threads abort the process if Python exits before they have freed the last loss
