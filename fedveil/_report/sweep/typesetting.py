"""Writes the cost table as table.md and table.tex. Whatever a cell holds stays text in both."""

import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path

from fedveil._report.sweep.cost_table import CostTable
from fedveil_core.storage.files import write_atomically
from fedveil_core.storage.text import printable

MARKDOWN, LATEX = "table.md", "table.tex"

# Markup, and what GitHub would turn into a link or an emoji.
_MARKDOWN_SIGNS = re.compile(r"[\\`*_\[\]<>|&~$#@]|:(?=\S)|(?<=www)\.", re.IGNORECASE)
_LATEX_SIGNS = {
    **{sign: f"\\{sign}" for sign in "#$%&_{}"},
    # After the \\ that ends a row, LaTeX would read these as its options.
    **{sign: f"{{{sign}}}" for sign in "[]*"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\`{}",
    "–": "{--}",
    "ε": r"$\varepsilon$",
    "δ": r"$\delta$",
    "±": r"$\pm$",
    "×": r"$\times$",
    "†": r"$^\dagger$",
    **{
        letter: f"\\{name}{{}}"
        for letter, name in zip("ßæÆœŒøØłŁ", ("ss", "ae", "AE", "oe", "OE", "o", "O", "l", "L"), strict=True)
    },
}
_LATEX_ACCENTS = dict(
    zip(
        "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327",
        "`'^~=u.\"rHvc",
        strict=True,
    )
)


def write_tables(folder: Path, table: CostTable | None) -> None:
    """Without a table, those of an earlier grid are removed."""
    for name, typeset in ((MARKDOWN, as_markdown), (LATEX, as_latex)):
        if table:
            write_atomically(folder / name, typeset(table))
        else:
            (folder / name).unlink(missing_ok=True)


def as_markdown(table: CostTable) -> str:
    def line(cells: Iterable[str]) -> str:
        return f"| {' | '.join(cells)} |"

    alignment = ["---:" if at >= table.first_number else "---" for at in range(len(table.columns))]
    header, *rows = (line(map(markdown_text, row)) for row in (table.columns, *table.rows))
    legend = markdown_text(" ".join([table.caption, *table.notes]))
    return "\n".join([header, line(alignment), *rows, "", legend, ""])


def as_latex(table: CostTable) -> str:
    def line(cells: Iterable[str]) -> str:
        return f"    {' & '.join(map(latex_text, cells))} \\\\"

    alignment = "l" * table.first_number + "r" * (len(table.columns) - table.first_number)
    rule = "\n    \\midrule\n" if any(len(group) > 1 for group in table.groups) else "\n"
    lines = [
        r"% Needs \usepackage{booktabs}. With graphicx too, a table that is too wide shrinks to fit.",
        r"\begin{table}",
        r"  \centering\footnotesize\setlength{\tabcolsep}{4pt}",
        rf"  \caption{{{latex_text(' '.join([table.caption, *table.notes]))}}}",
        r"  \providecommand{\resizebox}[3]{\makebox[#1]{#3}}",
        rf"  \sbox0{{\begin{{tabular}}{{@{{}}{alignment}@{{}}}}",
        r"    \toprule",
        line(table.columns),
        r"    \midrule",
        rule.join("\n".join(map(line, group)) for group in table.groups),
        r"    \bottomrule",
        r"  \end{tabular}}",
        r"  \resizebox{\ifdim\wd0>\linewidth\linewidth\else\wd0\fi}{!}{\usebox0}",
        r"\end{table}",
    ]
    return "\n".join([*lines, ""])


def markdown_text(text: str) -> str:
    return _MARKDOWN_SIGNS.sub(r"\\\g<0>", printable(text))


def latex_text(text: str) -> str:
    """ASCII that any engine sets without a package. A sign that its fonts lack is given by its number."""
    escaped = "".join(map(_latex_sign, unicodedata.normalize("NFC", printable(text))))
    return re.sub(r"(?<!{)([-'])(?=\1)", r"\1{}", escaped)


def _latex_sign(sign: str) -> str:
    if sign in _LATEX_SIGNS or sign.isascii():
        return _LATEX_SIGNS.get(sign, sign)
    letter, *marks = list(unicodedata.normalize("NFD", sign))
    if letter.isascii() and letter.isalpha() and len(marks) == 1 and marks[0] in _LATEX_ACCENTS:
        return f"\\{_LATEX_ACCENTS[marks[0]]}{{{letter}}}"
    return f"{{[U+{ord(sign):04X}]}}"
