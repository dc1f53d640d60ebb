"""Hooks for Claude Code, Codex and Gemini CLI. A warm call imports only `client`, so this file stays empty."""
