"""Domain adaptation with LoRA (needs peft): python examples/lora.py MODEL TEXT_FILE"""

import sys
from pathlib import Path

from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoTokenizer, TrainingArguments

from hf_pcgmlm import PCGBertForMaskedLM, PCGMLMTrainer, save_bert

name, text_file = sys.argv[1:]
tok = AutoTokenizer.from_pretrained(name)
lines = [line for line in Path(text_file).read_text(encoding="utf-8").split("\n") if line.strip()]
encoded = tok(lines, max_length=64, truncation=True, return_overflowing_tokens=True)["input_ids"]
dataset = [{"input_ids": ids} for ids in encoded]

# PEFT has no default target modules for a model type that it does not know, so they are named.
model = get_peft_model(PCGBertForMaskedLM.from_pretrained(name), LoraConfig(r=8, target_modules=["query", "value"]))
trainer = PCGMLMTrainer(
    model, TrainingArguments("adapter", learning_rate=1e-3), train_dataset=dataset, processing_class=tok
)
before = trainer.evaluate(dataset)["eval_loss"]
trainer.train()
trainer.save_model()

merged = PeftModel.from_pretrained(PCGBertForMaskedLM.from_pretrained(name), "adapter").merge_and_unload()
save_bert(merged, "merged")
tok.save_pretrained("merged")
after = PCGMLMTrainer(merged, trainer.args, processing_class=tok).evaluate(dataset)["eval_loss"]
print(f"loss on the training text: {before:.4f} {after:.4f}")
