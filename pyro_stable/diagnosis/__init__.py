"""Telling numerical errors from bugs, and finding the site and line at fault."""
