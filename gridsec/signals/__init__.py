"""Measurements: channel names, recordings, resampling and finding events."""
