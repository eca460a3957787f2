"""What is trained: the interface of a recipe, its metrics, and starting from other weights."""
