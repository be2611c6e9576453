"""What `train` and `finetune` share: the output folder, the training itself, and what is said and saved of it."""
