"""Watches a live run for what its reports cannot show. It never runs the model itself."""
