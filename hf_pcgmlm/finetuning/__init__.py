"""What the commands for classifiers share: labelled data, the recipe, the trainer and prediction."""
