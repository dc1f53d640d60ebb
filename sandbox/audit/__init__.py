"""The record of every call. This is the writing side; readers import the modules that they need."""

from sandbox.audit.log import AuditLog

__all__ = ["AuditLog"]
