def test_list_directory_shows_everything_with_its_kind(project):
    project.put({"a.txt": "12345", "node_modules/x": "", "empty/.keep": ""})
    (project.root / "empty/.keep").unlink()
    (project.root / "link").symlink_to("a.txt")
    assert project.ok("list_directory").output == "a.txt  (5 bytes)\nempty/\nlink -> a.txt\nnode_modules/"
    assert project.ok("list_directory", path="empty").output == "empty is empty."
    assert "Use read_file" in project.error("list_directory", path="a.txt")
