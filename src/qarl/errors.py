"""The exceptions for problems that the user can mend."""


class QarlError(ValueError):
    """Bad input. The message names the cause and the remedy; the command line prints it and exits 2."""


class StepFailed(QarlError):
    """The sampler gave no rollouts, or a reward failed on them all. The weights are still the last step's."""
