"""The tools that a model can call.

A tool first states its intent, which the policy judges, and then does its work through the runner of a lane. Start
with `base`. A tool that takes a path uses `path_lookup.locate` in its `intent`, and `path_lookup.use_existing` round
a call of `context.files` in its `run`. `list_directory` is a short example, and docs/architecture.md has the steps.
"""
