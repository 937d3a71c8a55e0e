"""A few proteins, and writers of the formats that are not text."""

import io
import zipfile

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq

PROTEINS = A, B, C, D = [
    "MKTAYIAKQRQISFVKSHFSRQ",
    "MSDNGPQNQRNAPRITFGGPSD",
    "MGLSDGEWQLVLNVWGKVEADI",
    "MALWMRLLPLLALLALWGPDPA",
]
DNA = "ATGGCCAAGCTTGACGTCAAAGGTTAA"


def parquet(**columns):
    pq.write_table(pa.table(columns), sink := io.BytesIO())
    return sink.getvalue()


def workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(sink := io.BytesIO())
    return sink.getvalue()


def zipped(**files):
    with zipfile.ZipFile(sink := io.BytesIO(), "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return sink.getvalue()


def as_fasta(proteins):
    return "".join(f">sp|P{index}|NAME\n{sequence}\n" for index, sequence in enumerate(proteins))


def sequences(corpus, members=None):
    return [corpus.sequence(index).tobytes().decode() for index in (range(len(corpus)) if members is None else members)]
