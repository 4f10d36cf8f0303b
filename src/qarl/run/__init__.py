"""The run folder: its lock, logs, checkpoints and report."""
