"""The Relay operators that TKD defines in place of TVM's own."""
