"""Aids for writing a policy. No verdict depends on anything here."""
