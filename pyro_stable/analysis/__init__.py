"""Turns step reports into totals, findings and curves. Nothing here imports torch."""
