"""Runs a Pyro model and guide so that their side effects can be undone."""
