"""Tests on a real cluster. They are a package so that it is taken down as soon as the last of them has ended."""
