"""Fine-tuning: the callback, the data and the recipe runner."""
