"""What a job is asked to do, and the files in which it answers."""
