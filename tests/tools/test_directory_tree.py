def test_a_tree_stops_at_its_depth_and_leaves_out_what_is_excluded(project):
    project.put(dict.fromkeys(["a/b/c/d.txt", "a/x.pyc", "docs/y.md", "z.txt"], ""))
    (project.root / "loop").symlink_to(".")
    assert project.ok("directory_tree", exclude=["*.pyc", "docs/"]).output == (
        "./\n  a/\n    b/\n      c/  ...\n  loop  (symlink)\n  z.txt"
    )


def test_the_pages_of_a_listing_or_a_tree_joined_are_the_whole(project):
    names = sorted(f"d/{n}" for n in range(620))
    project.put(dict.fromkeys(names, ""))
    listing = list(project.pages("list_directory", path="d"))
    tree = list(project.pages("directory_tree", path="."))
    assert (len(listing), len(tree)) == (4, 2)
    assert ["d/" + entry["name"] for page in listing for entry in page.data["entries"]] == names
    assert [entry["path"] for page in tree for entry in page.data["entries"]] == ["d", *names]
    assert "continuing in d/" in tree[1].output
