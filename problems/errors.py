"""What is raised when there is no answer to give."""


class SolveError(RuntimeError):
    """A batch row was not solved, or a gradient was asked for that does not exist."""


class NotUniqueError(SolveError):
    """The loss differs between equally good controls, so it has no gradient."""
