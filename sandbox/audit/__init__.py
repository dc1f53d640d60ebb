"""The record of every call. This is the writing side; readers import the modules that they need."""

from typing import TYPE_CHECKING

from sandbox import lazy

__all__ = ["AuditLog"]

if TYPE_CHECKING:
    from sandbox.audit.log import AuditLog
else:
    __getattr__ = lazy.exports(__name__, {"log": ("AuditLog",)})
