"""Rollouts from a vLLM server, which is sent our own codes and scales."""
