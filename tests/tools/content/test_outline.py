import pytest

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
