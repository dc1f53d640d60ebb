"""git's signing program in a lane that was granted signing. It sends what is to be signed to the host.

It is copied into the lane, so it uses only the standard library. The host's socket lies beside it. Its arguments
are the signature's format, the program that it stands in for, and that program's arguments.
"""

import json
import os
import socket
import sys


def main(form: str, program: str, *words: str) -> int:
    if form == "ssh" and words[:2] == ("-Y", "sign"):
        key = words[words.index("-f") + 1]
        if ".git_signing_key_tmp" in key:  # git puts a key that its settings spell out in a file
            with open(key) as file:
                key = file.read()
        with open(words[-1], "rb") as signed:
            payload = signed.read()
    elif form != "ssh" and "-bsau" in words:
        key, payload = words[-1], sys.stdin.buffer.read()
    else:
        os.execvp(program, (program, *words))
    with socket.socket(socket.AF_UNIX) as host:
        host.connect(os.path.dirname(__file__) + "/signer")
        host.sendall(json.dumps([form, key]).encode() + b"\n" + payload)
        host.shutdown(socket.SHUT_WR)
        signature, said = json.load(host.makefile("rb"))
    sys.stderr.write(said)
    if signature and form == "ssh":
        with open(words[-1] + ".sig", "w") as file:
            file.write(signature)
    else:
        sys.stdout.write(signature)
    return 0 if signature else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
