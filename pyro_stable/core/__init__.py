"""The guarded step. Nothing here knows of Pyro, writes a file or issues a warning."""
