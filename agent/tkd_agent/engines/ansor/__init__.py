"""The Ansor engine, for TVM 0.19."""

from tkd_agent.engines.ansor.cost_model import StudentModel

__all__ = ["StudentModel"]
