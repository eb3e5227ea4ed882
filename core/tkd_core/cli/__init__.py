"""What the two commands share: options, configuration files and the console."""
