"""The ranks of a job move the last run's results aside at the same time."""

from badbatch.output.results import folder
from badbatch.output.results.files import REPORT_MARKDOWN, TEST_FILE, is_ours


def test_a_file_that_another_rank_has_just_moved_is_passed_over(tmp_path, monkeypatch):
    def moving_the_first(file):
        if file.name == TEST_FILE:
            (tmp_path / REPORT_MARKDOWN).unlink(missing_ok=True)
        return is_ours(file)

    (tmp_path / REPORT_MARKDOWN).write_text("# badbatch report")
    (tmp_path / TEST_FILE).write_text("# Written by badbatch")
    with folder.claim(tmp_path, (), rank="1") as own:
        monkeypatch.setattr(folder, "is_ours", moving_the_first)
        earlier = own.retire((REPORT_MARKDOWN, TEST_FILE))
    assert [each.name for each in earlier.iterdir()] == [TEST_FILE]
