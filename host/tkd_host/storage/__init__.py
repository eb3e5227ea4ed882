"""What a running host keeps on its disk."""
