"""Long-lived processes that compile or run kernels, so that no hang, crash or leak reaches the agent."""
