"""The exceptions for problems that the user can mend."""


class QarlError(ValueError):
    """Bad input. The message names the cause and the remedy; the command line prints it and exits 2."""


class StepFailed(QarlError):
    """A step cannot go on, as when a reward, a user's loss or the sampler fails. Every rank raises it together."""
