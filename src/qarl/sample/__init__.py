"""Sampling: the engine of requests, `generate` on top of it, and the policy that `qarl.load` returns."""
