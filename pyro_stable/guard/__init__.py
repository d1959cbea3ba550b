"""The guard that every door shares: measure, judge, commit or abort, report."""
