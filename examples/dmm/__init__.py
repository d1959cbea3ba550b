"""The Deep Markov Model on polyphonic music. Run it with ``python -m examples.dmm``."""
