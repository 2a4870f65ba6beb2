"""What is serving and whether the server is well. The supervisor keeps it, and each front end has a copy."""

from dataclasses import dataclass, field

from convserve.service.front_end.served_model import Loaded


@dataclass
class State:
    serving: dict[str, Loaded] = field(default_factory=dict)
    loading: set[str] = field(default_factory=set)
    known: dict[str, int] = field(default_factory=dict)
    """Every name that has had a load, with its column on the board. Only these may be a metric's label."""
    started: bool = False
    draining: bool = False
    fault: str | None = None
    """Why only a restart will help."""
    pids: set[int] = field(default_factory=set)

    @property
    def unready(self) -> str | None:
        """Why no traffic should be sent here."""
        if self.fault:
            return self.fault
        if self.draining:
            return "the server is shutting down"
        return None if self.started else "the models are still loading"


def needs_restart(reason: str) -> str:
    return f"the server needs a restart: {reason}"


def hung(model: str, seconds: float) -> str:
    return f"a worker of {model} has hung for over {seconds:g} s"
