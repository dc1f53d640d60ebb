from sandbox.shell import analyse


def read(text):
    return analyse(text, "/ws", "/home/me")


def calls(text):
    """The words of each command that has any. The script must be understood in full."""
    script = read(text)
    assert script.complete, script.problem
    return [[word.text for word in command.words] for command in script.commands if command.words]


def last(text):
    script = read(text)
    assert script.complete, script.problem
    return script.commands[-1]


def lines(block):
    """One case a line. `⏎` stands for a newline."""
    return [line.strip().replace("⏎", "\n") for line in block.strip().splitlines()]
