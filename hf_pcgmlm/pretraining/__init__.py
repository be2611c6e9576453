"""What the commands that pretrain share: the recipe, the prepared text and the model."""
