"""What the agent's own machine is, and whether it is ready to tune."""
