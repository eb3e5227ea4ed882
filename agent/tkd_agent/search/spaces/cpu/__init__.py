"""The tilings that suit a CPU, in no engine's terms: how one is fitted to a task, and how the student improves it."""
