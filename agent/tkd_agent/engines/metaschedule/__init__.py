"""The MetaSchedule engine, for Apache's current TVM."""

from tkd_agent.engines.metaschedule.cost_model import StudentModel, quick_builder

__all__ = ["StudentModel", "quick_builder"]
