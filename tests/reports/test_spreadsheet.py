import csv
import io

from fleetwatch.reports.spreadsheet import as_csv


def test_no_cell_of_text_is_a_formula():
    [row] = csv.reader(
        io.StringIO(as_csv([["=1", " +1", "@a", "a;-1", "a-1", -1, None, {"a": 1}]]))
    )
    assert row == ["'=1", "' +1", "'@a", "a;'-1", "a-1", "-1", "", '{"a": 1}']


def test_no_cell_changes_the_direction_of_text():
    overrides = "\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069\u200e\u200f\u061c"
    assert as_csv([[f"a{overrides}é"]]) == f"a{'?' * len(overrides)}é\r\n"
