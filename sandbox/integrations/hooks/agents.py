"""The agents that have hooks, by name."""

from sandbox.integrations.hooks.agent import Agent
from sandbox.integrations.hooks.claude_code import ClaudeCode
from sandbox.integrations.hooks.codex import Codex
from sandbox.integrations.hooks.gemini import Gemini

AGENTS: dict[str, Agent] = {agent.name: agent for agent in (ClaudeCode(), Codex(), Gemini())}
