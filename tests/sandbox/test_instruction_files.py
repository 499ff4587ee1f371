from kajitori.sandbox.instruction_files import reached_from


def test_every_spelling_of_an_import_that_project_rules_follows_is_guarded(tmp_path):
    names = {"team notes.md", "docs/@team/a.md", "docs/b.md"}
    for name in names:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / ".git").mkdir()
    (tmp_path / "AGENTS.md").write_text(
        r"@team\ notes.md, @docs/@team/a.md と @docs\b.mdを参照", encoding="utf-8"
    )
    assert reached_from(tmp_path.resolve()) == names
