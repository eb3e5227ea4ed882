"""Building and timing programs, in long-lived workers whose hangs, crashes and leaks never reach the agent."""
