"""The exception for a model output that the loader cannot interpret without a guess."""


class AmbiguousOutput(Exception):
    """The main output has several possible meanings, or none. The model then loads, but only runs tensors."""

    def __init__(self, problem: str, remedy: str) -> None:
        super().__init__(problem, remedy)
        self.problem = problem
        """Completes "its output y of shape [batch, 3] ..."."""
        self.remedy = remedy
        """What to add to the settings file."""
