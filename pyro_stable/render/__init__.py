"""Turns data into text, plots and CSV. Nothing here imports torch."""
