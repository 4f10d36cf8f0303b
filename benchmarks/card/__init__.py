"""Tests, tuning and benchmarks for a bare GPU. benchmarks/card.sh runs them, and docs/gpu.md says how."""
