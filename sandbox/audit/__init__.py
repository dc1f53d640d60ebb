"""The tamper-evident record of every call.

The modules here write the log and verify it, and are part of the trusted core. Read `database` first, for the format,
and then `log`, `redact`, `verify` and `retention`. `push` and `otlp` send it off the machine. All that only reads or
shows the log is in `query`.
"""

from sandbox.audit.log import AuditLog

__all__ = ["AuditLog"]
