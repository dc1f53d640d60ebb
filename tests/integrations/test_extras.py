import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    ("module", "library", "extra"),
    [
        ("deepagents", "deepagents", "deepagents"),
        ("inspect_ai", "inspect_ai", "inspect"),
        ("openai_agents", "agents", "openai-agents"),
        ("pydantic_ai", "pydantic_ai", "pydantic-ai"),
    ],
)
def test_a_missing_framework_names_its_extra(module, library, extra):
    code = f"""
import sys
sys.modules[{library!r}] = None
try:
    import sandbox.integrations.{module}
except ImportError as error:
    print(*error.__notes__)
"""
    said = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    assert said.endswith(f"pip install '.[{extra}]'\n")
