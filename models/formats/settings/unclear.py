"""The exception for a model output that the loader cannot interpret without a guess."""


class Unclear(Exception):
    """The scored output has two readings, or none. The model then loads for tensors, and refuses photos."""

    def __init__(self, doubt: str, remedy: str) -> None:
        super().__init__(doubt, remedy)
        self.doubt = doubt
        """Completes "its output y of shape [batch, 3] ..."."""
        self.remedy = remedy
        """What to add to the settings file."""
