"""Finding files and lines: patterns, what is skipped, and the programs that search. Start with `searcher`."""
