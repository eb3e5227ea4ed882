"""The Ansor engine, for TVM 0.19. Some of its modules need no TVM, so its public name loads on first use."""

from typing import TYPE_CHECKING

__all__ = ["StudentModel"]

if TYPE_CHECKING:
    from tkd_agent.engines.ansor.cost_model import StudentModel
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from tkd_agent.engines.ansor.cost_model import StudentModel

        return StudentModel
