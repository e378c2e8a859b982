"""Workbooks as batch data."""

import json
from datetime import date, datetime

import openpyxl
import pytest

from support.commands import run_cli
from support.machines import write_test_file

MACHINE = """
inputs: {sku: string, price?: number, quantity?: integer, due?: string, paid?: boolean}
steps: [{return: "{{ input }}"}]
"""


def run_workbook(sheets, *options, hidden_sheet=None):
    workbook = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        sheet.sheet_state = "hidden" if name == hidden_sheet else "visible"
        for row in rows:
            sheet.append(row)
    workbook.save("rows.xlsx")
    return run_cli("batch", write_test_file(MACHINE), "rows.xlsx", "--out", "-", *options)


def read_rows(result):
    """Return each row's inputs that are not null, or its error message."""
    lines = map(json.loads, result.out.splitlines())
    return [
        line["error"]["message"] if "error" in line else {key: value for key, value in line["output"].items() if value}
        for line in lines
    ]


def test_cells_keep_their_values_below_a_title_and_blank_rows():
    rows = [
        [],
        [None, "Orders"],
        [None, "SKU", "Price", "Quantity", "Due", "Paid", "Note"],
        [None, 1007, 1.234, 3, date(2027, 1, 2), True, "x"],
        [],
        [None, "007", "2,5", "4", datetime(2027, 1, 2, 3, 4), "y"],
    ]
    result = run_workbook({"Notes": [["Read me"]], "Orders": rows}, "--decimal", "comma")
    assert read_rows(result) == [
        {"sku": "1007", "price": 1.234, "quantity": 3, "due": "2027-01-02", "paid": True},
        {"sku": "007", "price": 2.5, "quantity": 4, "due": "2027-01-02T03:04:00", "paid": True},
    ]
    assert "ignoring `Note`" in result.err


@pytest.mark.parametrize(("row", "expected"), [(["a", "#N/A"], "error #N/A"), ([12345678901234567, 1], "rounded")])
def test_invalid_cell_fails_its_row_with_the_row_number(row, expected):
    error, valid_row = read_rows(run_workbook({"Orders": [[], ["sku", "price"], row, ["b"]]}))
    assert (error[:13], expected in error, valid_row) == ("rows.xlsx:3: ", True, {"sku": "b"})


def test_sheet_must_be_selected_if_several_visible_sheets_match():
    sheets = {"May": [["sku"], ["a"]], "June": [["sku"], ["b"]]}
    assert "select one with --sheet" in run_workbook(sheets).err
    assert "did you mean `June`" in run_workbook(sheets, "--sheet", "Juni").err
    assert read_rows(run_workbook(sheets, "--sheet", "June")) == [{"sku": "b"}]
    assert read_rows(run_workbook(sheets, hidden_sheet="June")) == [{"sku": "a"}]
