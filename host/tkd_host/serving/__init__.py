"""The long-running host. Whatever it has answered is on its disk, so it may be killed at any moment."""
