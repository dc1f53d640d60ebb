"""Keeps the values that a command was given, or that are in hidden files, out of results and records.

`known.Secrets` is the way in. It collects values from variables, from hidden files and from git's history. `values`
decides which texts in them are secret, `masking` replaces those in output, and `fingerprints` lets a later process
recognise one without the value being stored.
"""
