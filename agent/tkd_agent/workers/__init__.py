"""Long-lived processes that hold the engine, so that its hangs, crashes and leaks never reach the agent."""
