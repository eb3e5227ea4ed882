"""The agent's two jobs, tuning and adapting, each from its input to its result."""
