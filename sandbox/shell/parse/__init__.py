"""Turns bash text into a tree of simple commands.

bashlex knows bash's grammar, but misreads quotes, heredocs and substitutions. So a pre-pass reads the words itself
(`prepass.py`, on top of `scanner.py`) and replaces each simple command by `x`. bashlex parses that skeleton
(`grammar.py`). `syntax.py` defines the result, and `expansion.py` later turns each word into arguments.
"""
