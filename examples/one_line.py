"""A `Trainer` script with the README's one changed line: python examples/one_line.py MODEL TEXT_FILE"""

import sys

from datasets import load_dataset
from transformers import AutoModelForMaskedLM, AutoTokenizer, TrainingArguments

from hf_pcgmlm import PCGMLMCollator, PCGMLMTrainer

name, text_file = sys.argv[1:]
tok = AutoTokenizer.from_pretrained(name)
text = load_dataset("text", data_files=text_file, split="train").filter(lambda line: line["text"].strip())
dataset = text.map(
    lambda batch: tok(batch["text"], max_length=64, truncation=True, return_overflowing_tokens=True),
    batched=True,
    remove_columns=["text"],
)

model = AutoModelForMaskedLM.from_pretrained(name)
args = TrainingArguments("adapted", num_train_epochs=1)

trainer = PCGMLMTrainer(model, args, data_collator=PCGMLMCollator(tok), train_dataset=dataset)  # the one line
trainer.train()
trainer.save_model()
print("saved a", type(AutoModelForMaskedLM.from_pretrained("adapted")).__name__, "| fast path:", trainer.fast_path)
