"""The operating system and other plumbing: files, the machine's lock, systemd and ONNX Runtime's sessions."""
