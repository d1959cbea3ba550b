"""The optimizer doors."""
