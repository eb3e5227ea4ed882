"""The search spaces that TKD writes itself, by kind of device."""
