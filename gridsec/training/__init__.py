"""One trainer for CPU, GPU and DDP, and the splits that it learns from."""
