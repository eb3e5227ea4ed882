"""What both engines use. It runs on either generation of TVM."""
