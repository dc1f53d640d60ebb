import base64
import json
import random

import nbformat
import pytest
from nbformat import v4

PNG = b"\x89PNG\r\n\x1a\n" + bytes(range(256)) * 200
SECRET = "k3J9xQ2mZ7vB4nL8pR5tW1yC6dF0hS"


def plot():
    return v4.new_output("display_data", {"image/png": base64.b64encode(PNG).decode(), "text/plain": "<Figure>"})


def sample():
    failure = v4.new_output("error", ename="KeyError", evalue="'b'", traceback=["\x1b[0;31mKeyError\x1b[0m: 'b'"])
    progress = v4.new_output("stream", name="stdout", text="10%\r50%\r100%\ndone\n")
    return v4.new_notebook(
        cells=[
            v4.new_markdown_cell("# Café\nNotes"),
            v4.new_code_cell('data = load("a.csv")\nif data:\n    show(data)', execution_count=1, outputs=[progress]),
            v4.new_code_cell("show(data)", execution_count=2, outputs=[plot()]),
            v4.new_code_cell('data["b"]', execution_count=3, outputs=[failure]),
        ]
    )


def with_lines(notebook):
    return json.loads(nbformat.writes(notebook))


SAVED_BY = {
    "jupyter": lambda notebook: nbformat.writes(notebook) + "\n",
    "two spaces, escaped": lambda notebook: json.dumps(with_lines(notebook), indent=2),
    "windows": lambda notebook: "\ufeff" + nbformat.writes(notebook).replace("\n", "\r\n"),
    "one line, whole strings": lambda notebook: json.dumps(notebook, ensure_ascii=False),
    "tabs": lambda notebook: json.dumps(with_lines(notebook), indent="\t", ensure_ascii=False),
}


@pytest.fixture
def notebook(project):
    project.put({"n.ipynb": SAVED_BY["jupyter"](sample())})
    return project


def sources(project):
    loaded = json.loads(project.bytes("n.ipynb"))
    nbformat.validate(loaded)
    return ["".join(cell["source"]) for cell in loaded["cells"]]


@pytest.mark.parametrize("saved_by", SAVED_BY)
def test_a_notebook_is_read_by_cell_with_images_as_images(project, saved_by):
    project.put({"n.ipynb": SAVED_BY[saved_by](sample())})
    result = project.ok("read_file", path="n.ipynb")
    assert result.output == (
        "[Cell 1: markdown]\n# Café\nNotes\n\n"
        '[Cell 2: code, run 1]\ndata = load("a.csv")\nif data:\n    show(data)\n[Output]\n100%\ndone\n\n'
        "[Cell 3: code, run 2]\nshow(data)\n[Image]\n\n"
        "[Cell 4: code, run 3]\ndata[\"b\"]\n[Error]\nKeyError: 'b'\n\n"
        "[4 of 4 cells.]"
    )
    assert [(image.mime_type, image.data) for image in result.images] == [("image/png", PNG)]


def test_offset_limit_outline_and_search_count_cells(notebook):
    pages = list(notebook.pages("read_file", path="n.ipynb", limit=3))
    assert [[cell["cell"] for cell in page.data["cells"]] for page in pages] == [[1, 2, 3], [4]]
    outline = notebook.ok("read_file", path="n.ipynb", outline=True, offset=3)
    assert outline.output.splitlines()[:2] == ["     3\tcode: show(data)", '     4\tcode: data["b"]  [raised an error]']
    found = notebook.ok("read_file", path="n.ipynb", search="^show|KeyError")
    assert [cell["cell"] for cell in found.data["cells"]] == [3, 4]
    assert "raw=true" in notebook.error("read_file", path="n.ipynb", offset=40)
    assert notebook.ok("read_file", path="n.ipynb", raw=True, limit=2).data["content"] == '{\n "cells": [\n'


def test_many_plots_do_not_keep_the_last_cell_from_one_read(project):
    cells = [v4.new_code_cell(f"plot({number})", outputs=[plot()]) for number in range(1, 41)]
    project.put({"n.ipynb": nbformat.writes(v4.new_notebook(cells=cells))})
    result = project.ok("read_file", path="n.ipynb")
    assert len(result.images) == 10 and len(result.output) < 5000
    assert "plot(40)\n[An image. To see it, read with offset=40.]" in result.output
    assert len(project.ok("read_file", path="n.ipynb", offset=40).images) == 1


def test_a_long_output_is_cut_after_masking_and_can_be_read_by_itself(project):
    def output(place):
        return v4.new_output("stream", name="stdout", text="x" * place + f" {SECRET} " + "y" * 5000)

    cells = [v4.new_code_cell("print(key)", outputs=[output(place)]) for place in range(975, 1000, 5)]
    project.put({".env": f"API_KEY={SECRET}\n", "n.ipynb": nbformat.writes(v4.new_notebook(cells=cells))})
    text = project.ok("read_file", path="n.ipynb").output
    assert "read with offset=2 and limit=1" in text and SECRET[:7] not in text
    assert "y" * 5000 in project.ok("read_file", path="n.ipynb", offset=2, limit=1).output


@pytest.mark.parametrize(
    ("text", "cause"),
    [("<<<<<<< HEAD\n{", "not valid JSON"), ('{"nbformat": 3}', "no `nbformat` of 4"), ("[" * 100_000, "valid JSON")],
    ids=["conflict", "old", "deep"],
)
def test_a_broken_notebook_is_shown_as_text_with_the_cause(project, text, cause):
    project.put({"n.ipynb": text})
    result = project.ok("read_file", path="n.ipynb")
    assert cause in result.output and result.data["type"] == "text"
    project.ok("edit_file", path="n.ipynb", insert_line=0, new_string="still editable")


@pytest.mark.parametrize("saved_by", SAVED_BY)
def test_edits_give_the_bytes_that_the_notebooks_own_program_would_save(project, saved_by):
    expected, chance = sample(), random.Random(7)
    project.put({"n.ipynb": SAVED_BY[saved_by](expected)})
    for step in range(12):
        cells, text = expected.cells, f'step({step}, "é\\\\")\n\tmore'
        number = chance.randint(1, len(cells))
        if step % 3 == 0:
            project.ok("edit_file", path="n.ipynb", cell=number, new_string=text)
            cells[number - 1].source = text
        elif step % 3 == 1:
            project.ok("edit_file", path="n.ipynb", cell=number - 1, cell_edit="insert_code", new_string=text)
            made = json.loads(project.bytes("n.ipynb"))["cells"][number - 1]
            cells.insert(number - 1, v4.new_code_cell(text, id=made["id"]))
        else:
            project.ok("edit_file", path="n.ipynb", cell=number, cell_edit="delete")
            del cells[number - 1]
        assert sources(project) == [cell.source for cell in cells]
        if "whole strings" not in saved_by:
            assert project.bytes("n.ipynb").decode() == SAVED_BY[saved_by](expected)


def test_every_cell_can_be_deleted_and_a_first_one_added(notebook):
    for _ in range(4):
        notebook.ok("edit_file", path="n.ipynb", cell=1, cell_edit="delete")
    assert notebook.ok("read_file", path="n.ipynb").output.startswith("[0 of 0 cells.]")
    notebook.ok("edit_file", path="n.ipynb", cell=0, cell_edit="insert_markdown", new_string="# New")
    assert sources(notebook) == ["# New"]


def test_source_is_quoted_as_it_is_shown(notebook):
    notebook.ok("edit_file", path="n.ipynb", old_string='load("a.csv")\nif data:', new_string='load("b.csv")\nif ok:')
    assert "cells 2, 3" in notebook.error("edit_file", path="n.ipynb", old_string="show(", new_string="draw(")
    notebook.ok("edit_file", path="n.ipynb", cell=3, old_string="show(", new_string="draw(")
    notebook.ok("edit_file", path="n.ipynb", old_string="if ok:\n  show(data)", new_string="if ok:\n  stop()")
    notebook.ok("edit_file", path="n.ipynb", old_string="data", new_string="rows", replace_all=True)
    notebook.ok("edit_file", path="n.ipynb", cell=1, insert_line=1, new_string="By me")
    assert sources(notebook) == [
        *("# Café\nBy me\nNotes", 'rows = load("b.csv")\nif ok:\n    stop()', "draw(rows)", 'rows["b"]')
    ]
    assert len(notebook.ok("read_file", path="n.ipynb").images) == 1


@pytest.mark.parametrize(
    ("tool", "arguments", "cause"),
    [
        ("edit_file", {"old_string": '"nbformat": 4,', "new_string": '"nbformat": 4'}, "not valid JSON"),
        ("edit_file", {"old_string": '"execution_count": 1,', "new_string": "", "raw": True}, "`execution_count`"),
        ("edit_file", {"old_string": "nowhere", "new_string": "x"}, "is in no cell"),
        ("edit_file", {"insert_line": 3, "new_string": "x"}, "Give `cell`"),
        ("edit_file", {"cell": 9, "new_string": "x"}, "There is no cell 9"),
        ("edit_file", {"cell": 0, "cell_edit": "delete"}, "There is no cell 0"),
        ("write_file", {"content": "[Cell 1: markdown]\n# Title"}, "use edit_file"),
    ],
)
def test_no_call_leaves_a_broken_notebook(notebook, tool, arguments, cause):
    before = notebook.bytes("n.ipynb")
    assert cause in notebook.error(tool, path="n.ipynb", **arguments)
    assert notebook.bytes("n.ipynb") == before


def test_what_is_in_no_cell_is_edited_in_the_json(notebook):
    notebook.ok("edit_file", path="n.ipynb", old_string='"execution_count": 3', new_string='"execution_count": 9')
    assert "[Cell 4: code, run 9]" in notebook.ok("read_file", path="n.ipynb").output
