from datetime import UTC, date, datetime, time, timedelta

import pytest

from sandbox.audit.query.filters import parse_time
from sandbox.errors import AuditError


@pytest.mark.parametrize(
    ("text", "hours"),
    [
        ("2h", 2),
        ("90m", 1.5),
        ("1h30m", 1.5),
        (" 1.5 d ", 36),
        ("1w", 168),
        ("2 hours ago", 2),
        ("30 min", 0.5),
        ("now", 0),
    ],
)
def test_a_span_counts_back_from_now(text, hours):
    for end in (False, True):
        assert abs(datetime.now(UTC) - timedelta(hours=hours) - parse_time(text, end)) < timedelta(minutes=1)


@pytest.mark.parametrize(
    "text", ["2024-12-24", "2024/12/24", "Dec 24 2024", "24 December 2024", "12/24/2024", "24.12.2024"]
)
def test_a_day_runs_from_its_start_to_its_end(text):
    assert (parse_time(text), parse_time(text, end=True)) == (
        datetime(2024, 12, 24).astimezone(),
        datetime(2024, 12, 25).astimezone(),
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("2024-12-24 18:00", datetime(2024, 12, 24, 18)),
        ("Dec 24 2024 6pm", datetime(2024, 12, 24, 18)),
        ("2024-12-24T18:00:00Z", datetime(2024, 12, 24, 18, tzinfo=UTC)),
        ("December 2024", datetime(2025, 1, 1)),
        ("2024-02", datetime(2024, 3, 1)),
    ],
)
def test_an_end_is_exact_if_it_has_a_time_of_day(text, expected):
    assert parse_time(text, end=True) == expected.astimezone()


def test_days_by_name_lie_in_the_past():
    assert parse_time("Yesterday") == datetime.combine(date.today() - timedelta(days=1), time()).astimezone()
    monday = parse_time("last monday")
    assert (monday.weekday(), monday.hour) == (0, 0) and 0 <= (date.today() - monday.date()).days <= 7
    assert 2.9 < (datetime.now(UTC) - parse_time("3 days ago")) / timedelta(days=1) < 3.1


@pytest.mark.parametrize("text", ["", "soonish", "30", "2024-13-45", "9" * 30 + "d"])
def test_what_is_no_time_is_refused(text):
    with pytest.raises(AuditError, match="Cannot read"):
        parse_time(text)
