"""Records reports, and writes and reads logs. Nothing here imports torch."""
