"""Keeps the values that a command was given, or that are in hidden files, out of results and records.

`known.Secrets` is the way in. It learns values from files (`values`), from git's history (`history`) and from earlier
processes (`fingerprints`), and replaces them (`masking`) in what lanes and jobs print (`runners`).
"""
