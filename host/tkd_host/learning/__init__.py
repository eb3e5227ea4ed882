"""Cost models in torch, and how they are trained. Importing any module here imports torch."""
