"""The native CPU backend. Its kernels are in csrc/."""
