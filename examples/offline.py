"""What the framework examples share: a real endpoint if one is named, and else a scripted model on loopback."""

import argparse
import os
import tempfile
from contextlib import contextmanager
from typing import NamedTuple

from sandbox.integrations.scripted import ScriptedModel


class Setting(NamedTuple):
    task: str
    workspace: str
    model: str
    url: str
    key: str


@contextmanager
def setting(description, script):
    """Offline, the agent works in a temporary folder."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", nargs="?", default="Write a greeting to hello.txt, and show it.")
    parser.add_argument("--url", help="an endpoint that speaks OpenAI's API. Its key is read from OPENAI_API_KEY")
    parser.add_argument("--model", help="the model at that endpoint")
    args = parser.parse_args()
    if bool(args.url) != bool(args.model):
        parser.error("--url and --model go together")
    if args.url:
        yield Setting(args.task, ".", args.model, args.url, os.environ.get("OPENAI_API_KEY", "none"))
        return
    with ScriptedModel(script) as model, tempfile.TemporaryDirectory() as workspace:
        yield Setting(args.task, workspace, "scripted", model.openai_url, "none")


def last_result(request):
    """A scripted turn that repeats what the last tool said."""
    return f"The last tool said: {request['messages'][-1]['content']}"


def confirm(text):
    try:
        return input(f"{text}\nApprove? [y/N] ").strip().lower() in ("y", "yes")
    except EOFError:
        return False
