"""One file a model, with its features as its first layers."""
