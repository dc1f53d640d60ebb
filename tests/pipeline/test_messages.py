from sandbox.model import Change, ChangeKind, Role
from sandbox.pipeline.messages import changed, listing


def created(*paths):
    return [Change(path.rstrip("/"), ChangeKind.CREATED, folder=path.endswith("/")) for path in paths]


def test_a_few_changes_are_each_named_and_a_folder_ends_in_a_slash():
    assert listing(created("a/", "a/b")) == "created a/, created a/b"


def test_many_changes_are_summed_up_by_their_top_folder():
    build = created("build/", *(f"build/{number}.o" for number in range(40)))
    assert listing(build + created("src/main.c")) == "41 changes in build/, created src/main.c"
    assert listing(created(*"abcdefgh") + build).endswith("created h and 41 more")


def test_only_an_install_gets_a_note_on_what_it_changed():
    def in_venv(path, packages=""):
        return Change(f"v/{path}", ChangeKind.CREATED, role=Role.DEPENDENCY, group="v", packages=packages)

    assert changed([*created("a"), in_venv("lib/__pycache__/six.pyc")]) == ()
    [note] = changed([*created("a"), in_venv("lib/six-1.0.dist-info/METADATA", "+six 1.0")])
    assert note.text == (
        "Changed in the workspace: v/ (dependencies: added six 1.0); "
        "outside dependency folders and lock files: created a."
    )
