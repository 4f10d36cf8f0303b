"""Measuring a model: accuracy, the cost of each scheme, and the checks of `qarl doctor`."""
