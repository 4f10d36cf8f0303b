"""Sampling: the engine, its scheduler, and the policy that `qarl.load` returns."""
