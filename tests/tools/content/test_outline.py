import os
import subprocess
import sys

import pytest

from sandbox.errors import ToolError
from sandbox.tools.content import outline_worker
from sandbox.tools.content.outline import outline

SOURCES = {
    "a.py": ("@d\nclass A:\n  async def f(s):\n    x = 'def no(): 0'\ndef g(): ...", "A@2 .f@3 g@5"),
    "a.js": ("class A {\n  f() {}\n}\nconst g = () => 1, n = 2;\nexport function h() {}", "A@1 .f@2 g@4 h@5"),
    "a.ts": ("interface I {\n  f(): void\n}\ntype T = 1\nenum E {}", "I@1 .f@2 T@4 E@5"),
    "a.tsx": ("export const App = () => <a>{1}</a>", "App@1"),
    "a.go": ("package p\ntype T struct{}\nfunc (t T) M() {}\nfunc F() {}", "T@2 M@3 F@4"),
    "a.rs": ("struct S;\nimpl S {\n  fn f() {}\n}", "S@1 S@2 .f@3"),
    "A.java": ("class A {\n  @Override\n  void f() {}\n}", "A@1 .f@3"),
    "a.c": ("struct s { int x; };\nstatic char *\nf(struct s *p) { return 0; }", "s@1 f@3"),
    "a.cpp": ("namespace n {\nclass A { void f() {} };\nint &A::g() {}\n}", "n@1 .A@2 ..f@2 .A::g@3"),
    "a.cs": ("class A {\n  void F() {}\n}", "A@1 .F@2"),
    "a.rb": ("module M\n  class A\n    def f; end\n  end\nend", "M@1 .A@2 ..f@3"),
    "a.php": ("<?php\nclass A {\n  function f() {}\n}\nfunction g() {}", "A@2 .f@3 g@5"),
    "a.sh": ("f() {\n  :\n}", "f@1"),
    "a.kt": ("class A {\n  fun f() {}\n}\n", "A@1 .f@2"),
    "a.swift": ("struct A {\n  func f() {}\n}", "A@1 .f@2"),
    "broken.py": ("def f():\n  x = = 1\n\ndef g(): ...", "f@1 g@4"),
}


@pytest.mark.parametrize(("name", "case"), SOURCES.items(), ids=SOURCES)
def test_definitions_have_their_name_line_and_depth(name, case):
    source, expected = case
    assert " ".join(f"{'.' * d.depth}{d.name}@{d.line}" for d in outline(name, source.encode())) == expected


def test_a_long_file_with_wide_characters_is_outlined_to_its_end():
    source = "".join(f"def é{n}():\n    return '€€€€€'\n" for n in range(3000)).encode()
    assert [(d.name, d.line) for d in outline("a.py", source)] == [(f"é{n}", 2 * n + 1) for n in range(3000)]


def test_deep_nesting_is_no_error():
    assert [d.name for d in outline("a.js", b"function f() {}\n" + b"[" * 5000 + b"]" * 5000)] == ["f"]


def test_no_parser_is_loaded_in_the_calling_process():
    code = "import sys; from sandbox.tools.content.outline import *; outline('a.c', b'int f() {}'); print(*sys.modules)"
    assert "tree_sitter" not in subprocess.check_output([sys.executable, "-c", code], text=True)


@pytest.fixture
def parser_runs(tmp_path, monkeypatch):
    """Puts code where the real worker parses, as a source that took the parser over would."""

    def install(code):
        (tmp_path / "tree_sitter").mkdir()
        (tmp_path / "tree_sitter/__init__.py").write_text(
            "import os, socket, struct\nLanguage = id\nclass Parser:\n  def __init__(self, language): pass\n"
            f"  def parse(self, source):\n    {code}\n    os._exit(0)\n"
        )
        monkeypatch.delitem(sys.modules, "tree_sitter", raising=False)
        monkeypatch.syspath_prepend(tmp_path)

    return install


@pytest.mark.parametrize(
    "code",
    [
        "open('{marker}').read()",
        "os.unlink('{marker}')",
        "os.write({descriptor}, b'x')",
        "socket.socket(socket.AF_UNIX)",
        "os.fork()",
        "os.kill({pid}, 0)",
        "os.environ['MARKER']",
        "bytearray(2 << 30)",
        "[os.write(1, bytes(20 << 20)) for _ in range(3)]",
        "os.write(1, b'odd')",
        "os.write(1, struct.pack('5I', 0, 1, 99, 0, 0))",
        "os.write(1, struct.pack('5I', 0, 1, 0, 0, 1 << 30))",
    ],
)
def test_a_parser_that_is_taken_over_reaches_nothing(parser_runs, tmp_path, monkeypatch, code):
    monkeypatch.setenv("MARKER", "x")
    with open(tmp_path / "marker", "w") as marker:
        os.set_inheritable(marker.fileno(), True)
        parser_runs(code.format(marker=marker.name, descriptor=marker.fileno(), pid=os.getpid()))
        with pytest.raises(ToolError, match="The parser failed"):
            outline("a.py", b"x")


def test_all_that_a_parser_can_do_is_point_at_the_source(parser_runs):
    parser_runs("os.write(1, struct.pack('5I', 0, 1, 0, 0, 0))")
    assert [d.name for d in outline("a.py", b"xy")] == ["x"]


def test_a_parser_that_never_ends_is_stopped(parser_runs, monkeypatch):
    monkeypatch.setattr(outline_worker, "MAX_SECONDS", 0.3)
    parser_runs("while True: pass")
    with pytest.raises(ToolError, match="too long"):
        outline("a.py", b"x")
