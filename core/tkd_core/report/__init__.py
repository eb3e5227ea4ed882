"""A job's report: one page, with no script and nothing to fetch."""
