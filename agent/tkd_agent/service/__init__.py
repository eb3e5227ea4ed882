"""The agent as a service: it takes a host's jobs, and loses nothing that it has measured."""
