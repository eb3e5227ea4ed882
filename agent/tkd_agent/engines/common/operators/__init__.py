"""What TKD computes in its own way, as tensor expressions that either generation of TVM takes."""
