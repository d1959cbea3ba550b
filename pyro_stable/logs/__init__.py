"""Writing, reading and explaining logs. Nothing here imports torch or Pyro."""
