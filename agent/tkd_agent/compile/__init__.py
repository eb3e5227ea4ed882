"""`tkd compile`: a library with no measuring, for this machine or for another."""
