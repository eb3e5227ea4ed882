"""What each `tkd` command does, as functions."""
