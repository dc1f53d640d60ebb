"""The one pipeline."""

from sandbox.pipeline.batch import Asked
from sandbox.pipeline.caller import Caller
from sandbox.pipeline.entry import Pipeline

__all__ = ["Asked", "Caller", "Pipeline"]
