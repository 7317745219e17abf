"""The batched time-domain engine."""
