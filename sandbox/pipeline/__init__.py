"""The one pipeline, and the only place that joins the packages below it.

call -> validate -> classify -> decide -> (preview) -> (approve) -> run or apply -> result
"""

from sandbox import lazy

with lazy.loading():
    from sandbox.pipeline.batch import Asked
    from sandbox.pipeline.caller import Caller
    from sandbox.pipeline.entry import Pipeline

__all__ = ["Asked", "Caller", "Pipeline"]
