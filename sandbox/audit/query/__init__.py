"""All that only reads the audit log, or shows it. Nothing that writes or verifies the log imports from here."""
