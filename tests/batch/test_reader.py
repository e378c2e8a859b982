import csv
import io
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine.batch.cell_parser import CellParser
from engine.batch.reader import DataReader
from engine.batch.rows import InvalidRowError
from engine.language import limits
from engine.language.errors import UsageError
from engine.language.validation import SchemaValidator

TEXT, NUMBER, INTEGER = {"type": "string"}, {"type": "number"}, {"type": "integer"}
ORDER = SchemaValidator({"properties": {"item": TEXT, "unit_price": NUMBER}})
NOTE = SchemaValidator({"properties": {"note": TEXT}})
EXPECTED_ROWS = [{"item": "Tée", "unit_price": 1.5}, {"item": "Jam"}]


def parse_file(content, inputs=ORDER, name="rows.csv", required_columns=(), **settings):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return [
        f"{row.line}: {row.error}" if row.error else row.inputs
        for row in DataReader(Path(name), **settings).read_rows(inputs, required_columns)
    ]


@pytest.mark.parametrize(
    "text",
    [
        "item,unit_price\nTée,1.5\nJam,\n",
        "\ufeffitem,unit_price\r\nTée,1.5\r\nJam,",
        "item,unit_price\rTée,1.5\rJam\r",
        "item;unit_price\nTée;1,5\nJam; \n",
        "item\tunit_price\nTée\t1.5\nJam\t\n",
        "sep=|\nitem|unit_price\nTée|1.5\nJam|\n",
        "\n,\nitem,unit_price\n\nTée,1.5\n,\nJam,\n \n",
        "Orders, by item,\nExported:,today\n\nitem,unit_price\nTée,1.5\nJam,\n",
        ' UNIT PRICE ,Id,"Item",,\n1.5,7,Tée,,\n,8,Jam,,\n',
        'unitPrice, item\n1.5, "Tée"\n, Jam\n',
        '[\r\n  {"item": "Tée", "unit_price": 1.5},\r\n  {"item": "Jam"}\r\n]\r\n',
        '{"item": "Tée", "Unit Price": 1.5, "id": 7}\n\n{"item": "Jam"}',
    ],
)
def test_file_variants_parse_to_the_same_rows(text):
    assert parse_file(text) == EXPECTED_ROWS


def test_title_equal_to_an_input_name_is_not_the_header():
    assert parse_file("Note\n\nid,note\n1,a\n", NOTE) == [{"note": "a"}]


def test_comma_is_text_in_a_single_column_file():
    assert parse_file('note\nwell, yes\n"a,\nb"\nsee,note,here\n', NOTE) == [
        {"note": text} for text in ("well, yes", "a,\nb", "see,note,here")
    ]


def test_cell_can_exceed_the_default_csv_field_limit():
    assert parse_file(f"note\n{'x' * 200_000}\n", NOTE) == [{"note": "x" * 200_000}]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_byte_order_mark_selects_the_encoding(encoding):
    assert parse_file("\ufeffitem\tunit_price\r\nTée\t1.5\r\nJam\t\r\n".encode(encoding)) == EXPECTED_ROWS


def test_invalid_item_of_a_json_array_fails_alone_with_its_line_number():
    text = '[\n{"item":\n"a"},\n\n7,\n{"item": "b"}]'
    expected_error = "5: a row must be an object of inputs, not integer"
    assert parse_file(text, name="rows.json") == [{"item": "a"}, expected_error, {"item": "b"}]
    assert parse_file("[]", name="rows.json") == []


def test_other_encoding_is_rejected_unless_specified():
    encoding = "cp1252"
    content = "item,unit_price\nTée,1.5\nJam,\n".encode(encoding)
    with pytest.raises(UsageError, match=r"rows.csv:\d: .* not utf-8 text; .*--encoding"):
        parse_file(content)
    assert parse_file(content, encoding=encoding) == EXPECTED_ROWS


@pytest.mark.parametrize(
    ("line", "expected_error"),
    [("a,b,1", "2: the row has 3 cells"), ('"a"b,1', "2: a quoted cell"), ('a,"1,234"', "2: `unit_price` is")],
)
def test_invalid_csv_row_fails_alone(line, expected_error):
    bad, good = parse_file(f"item,unit_price\n{line}\nJam,\n")
    assert (bad[: len(expected_error)], good) == (expected_error, {"item": "Jam"})


@pytest.mark.parametrize("line", ["{oops", "[1]", '{"item": 1, "ITEM": 2}', "[" * 100_000])
def test_invalid_json_line_fails_alone(line):
    first, bad, last = parse_file(f'{{"item": "a"}}\n{line}\n{{"item": "b"}}\n', name="rows.jsonl")
    assert (first, bad[:3], last) == ({"item": "a"}, "2: ", {"item": "b"})


@pytest.mark.parametrize(
    ("text", "name", "message"),
    [
        ("", "rows.csv", "rows.csv is empty"),
        ("thing,unit_price\na,1\n", "rows.csv", "rows.csv:1: there is no column for `item`"),
        ("item,Item\na,b\n", "rows.csv", "both `item` and `Item`"),
        ('item,n\na,1\n"b,2\nc,3\n', "rows.csv", "rows.csv:3: a quoted cell"),
        ('{\n"item": "a"\n}', "rows.json", "one JSON object"),
        ('[\n{"item": "a"}\n{"item": "b"}]', "rows.json", "rows.json:3: cannot parse the file as a JSON array"),
        ("[\n" + "{},\n" * 500, "rows.json", "over the limit"),
        ("PK", "rows.xlsx", "cannot read rows.xlsx as a workbook"),
        ("item\n" + "x" * 2_000, "rows.csv", "rows.csv:2: the line is longer"),
    ],
)
def test_file_level_error_names_its_cause(text, name, message, monkeypatch):
    monkeypatch.setattr(limits, "INPUT_BYTES", 1_000)
    with pytest.raises(UsageError, match=message):
        parse_file(text, name=name, required_columns=["item"])


def test_file_without_a_header_is_rejected_even_if_all_inputs_are_optional():
    with pytest.raises(UsageError, match="no column"):
        parse_file("a,1\nb,2\n")


@pytest.mark.parametrize(
    ("text", "schema", "value"),
    [
        (" 007 ", TEXT, " 007 "),
        (" 007 ", INTEGER, 7),
        ("1.234", NUMBER, 1.234),
        ("0,123", NUMBER, 0.123),
        ("-.5", NUMBER, -0.5),
        ("1,234.5", NUMBER, 1234.5),
        ("1.234,5", NUMBER, 1234.5),
        ("1,234,567", INTEGER, 1234567),
        ("12,34,567", INTEGER, 1234567),
        ("\u22121\u00a0234,5", NUMBER, -1234.5),
        ("1'234", INTEGER, 1234),
        ("1,5E-3", NUMBER, 0.0015),
        ("9007199254740993", NUMBER, 9007199254740993),
        *((text, NUMBER, text) for text in ("1,2,3", "12%", "$5", "NaN", "1e999", "2²", "-")),
        ("TRUE", {"type": "boolean"}, True),
        ("0", {"type": ["boolean", "null"]}, False),
        ("Pro ", {"enum": ["free", "pro"]}, "pro"),
        ("2", {"enum": [1, 2]}, 2),
        ('["a"]', {"type": "array"}, ["a"]),
    ],
)
def test_cell_is_parsed_as_its_declared_type(text, schema, value):
    parsed = CellParser(",", None).parse_cell("n", text, schema)
    assert (parsed, type(parsed)) == (value, type(value))


@pytest.mark.parametrize(
    ("text", "schema", "delimiter", "with_point", "with_comma"),
    [("1,234", NUMBER, ",", 1234, 1.234), ("1.234", NUMBER, ";", 1.234, 1234), ("1.000", INTEGER, ",", 1, 1000)],
)
def test_ambiguous_number_requires_a_decimal_mark(text, schema, delimiter, with_point, with_comma):
    with pytest.raises(InvalidRowError, match="could be"):
        CellParser(delimiter, None).parse_cell("n", text, schema)
    assert [CellParser(delimiter, mark).parse_cell("n", text, schema) for mark in ".,"] == [with_point, with_comma]


def test_integer_in_scientific_notation_is_rejected():
    with pytest.raises(InvalidRowError, match="rounded"):
        CellParser(",", None).parse_cell("id", "1.23457E+15", INTEGER)


@given(
    st.lists(st.text(' a,;\t|"\r\né\u2028\ufeff{').filter(str.strip), max_size=5),
    st.sampled_from(",;\t"),
    st.booleans(),
)
def test_any_text_round_trips_through_csv(notes, delimiter, single_column):
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter).writerows(
        [note] if single_column else [note, "x"] for note in ("note", *notes)
    )
    assert parse_file(file.getvalue(), NOTE) == [{"note": note} for note in notes]
