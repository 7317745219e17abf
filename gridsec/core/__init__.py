"""Errors, settings, provenance and atomic writes: what every other package shares."""
