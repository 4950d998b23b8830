"""A small table, written as text or as a workbook."""

import csv
import io

import openpyxl

HEADER = ["Age", "City", "Net pay", "Outcome"]
ROWS = [
    [30, "Zürich", 1200.5, "ill"],
    [50, "Oslo", -2.125, "well"],
    [30, "Oslo", 3400.25, "well"],
    [50, "Zürich", 10.0, "ill"],
]


def text(header=HEADER, rows=ROWS, **style):
    buffer = io.StringIO()
    csv.writer(buffer, **{"lineterminator": "\n", **style}).writerows([header, *rows])
    return buffer.getvalue()


def workbook(**sheets):
    book, buffer = openpyxl.Workbook(write_only=True), io.BytesIO()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(buffer)
    return buffer.getvalue()
