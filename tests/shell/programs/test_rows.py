from sandbox.shell.programs import rows
from sandbox.shell.programs.rows import ROWS, find_row, flag_spellings


def test_flags_know_their_other_spellings():
    assert flag_spellings("git", "push", "-f") == {"-f", "--force"}
    assert flag_spellings("rm", "", "-R") == {"-r", "-R", "--recursive"}
    assert flag_spellings("unheard-of", "", "-x") == {"-x"}


def test_every_row_is_well_formed():
    for name in rows.row_names():
        row = find_row(name)
        parts = [*row.flags.values(), *row.operands]
        assert row.traits.union(*(part.traits for part in parts)) <= rows.TRAITS.keys(), name
        assert {part.role for part in parts} <= {"", *rows.ROLES}, name
        assert " " not in name or find_row(name.rpartition(" ")[0]), name


def test_no_program_has_two_rows():
    names = [name for key, _ in ROWS for name in rows.spell_out(key)]

    assert sorted(names) == sorted(set(names))
