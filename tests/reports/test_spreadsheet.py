import csv
import io

from fleetwatch.reports.spreadsheet import as_csv


def test_no_cell_of_text_is_a_formula():
    [row] = csv.reader(
        io.StringIO(as_csv([["=1", " +1", "@a", "a;-1", "a-1", -1, None, {"a": 1}]]))
    )
    assert row == ["'=1", "' +1", "'@a", "a;'-1", "a-1", "-1", "", '{"a": 1}']
