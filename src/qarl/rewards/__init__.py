"""Rewards: the built-in graders, and users' functions in worker processes."""
