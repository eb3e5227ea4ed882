"""From users' logs to the examples that a model trains on."""
