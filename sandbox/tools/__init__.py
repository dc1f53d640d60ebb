"""The tools that a model can call.

A tool first states its intent, which the policy judges, and then does its work through the runner of a lane. Start
with `base`. To add a tool, write its class in a new module, and add a row to `registry.BUILT_IN`.
"""
