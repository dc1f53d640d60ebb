"""The record of every call. Only the writing side loads here; readers import the modules that they need."""

from sandbox.audit.log import AuditLog

__all__ = ["AuditLog"]
