"""What several commands share: their arguments, their output folder, training, and the final save."""
