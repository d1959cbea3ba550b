"""Finds the site, operation and line that make a step fail."""
