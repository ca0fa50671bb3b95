"""Converting a table to LaTeX that pdflatex compiles with the booktabs and adjustbox packages."""

import re
import unicodedata

from jaxdef.report.shown import Entry, TableText, ViewColumn, view_of

_MATHS = {
    **{"∞": "infty", "·": "cdot", "×": "times", "±": "pm", "≤": "leq", "≥": "geq", "≈": "approx"},
    **{"→": "rightarrow", "↑": "uparrow", "↓": "downarrow", "ℓ": "ell", "★": "star"},
    **{"ε": "varepsilon", "ϵ": "epsilon", "λ": "lambda", "Λ": "Lambda"},
}
# The other Greek letters that TeX names as Unicode does.
_MATHS |= {x: unicodedata.name(x).split()[-1].lower() for x in "αβγδζηθικμνξπρστυφχψω"}
_MATHS |= {x: unicodedata.name(x).split()[-1].title() for x in "ΓΔΘΞΠΣΦΨΩ"}
_ESCAPES = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"|": r"\textbar{}", "<": r"\textless{}", ">": r"\textgreater{}"}
    | {"`": r"\textasciigrave{}", "−": "$-$", "–": "--"}
    | {chr(ord("₀") + digit): f"$_{digit}$" for digit in range(10)}
    | {character: f"$\\{name}$" for character, name in _MATHS.items()}
)
# jaxdef's own symbols with a subscript: a norm before its radius, and BUZZ's p_d.
_SYMBOL = re.compile(r"\b(L∞|L\d(?= \d| radius| distance|\))|p_d\b)")
# A column of longer text than this is set as paragraphs, so that the table need not shrink.
_LONGEST_LINE = 48


def _escape(text: str) -> str:
    pieces = _SYMBOL.split(text)
    for number, piece in enumerate(pieces):
        if number % 2:
            subscript = r"\infty" if piece[-1] == "∞" else piece[-1]
            pieces[number] = f"${piece[0]}_{subscript}$"
        else:
            # Put {} between two hyphens, which TeX would otherwise join into a dash.
            pieces[number] = "-{}".join(x.translate(_ESCAPES) for x in re.split(r"-(?=-)", piece))
    return "".join(pieces)


def _has_intervals(column: ViewColumn) -> bool:
    return any(entry.interval for entry in column.entries)


def _alignment(column: ViewColumn) -> str:
    """Values and intervals get a column each, so that both line up."""
    if column.is_numeric:
        return r"r@{\ }l" if _has_intervals(column) else "r"
    is_long = any(len(entry.text) > _LONGEST_LINE for entry in column.entries)
    return r"p{0.5\linewidth}" if is_long else "l"


def _across(column: ViewColumn, text: str) -> str:
    return rf"\multicolumn{{2}}{{c}}{{{text}}}" if _has_intervals(column) else text


def _cell(column: ViewColumn, entry: Entry) -> str:
    text = _escape(entry.text)
    if column.is_numeric:
        text = re.sub(r"^-(?=\d)", "$-$", text)
    if entry.is_bold:
        text = rf"\textbf{{{text}}}"
    if not entry.interval:
        return _across(column, text)
    interval = re.sub(r"-(?=\d)", "$-$", _escape(entry.interval))
    return rf"{text} & {{\scriptsize {interval}}}"


def _line(cells: list[str]) -> str:
    text = " & ".join(cells)
    # A leading [ or * would be read as an argument of the line break or rule before it.
    guard = "{}" if text.lstrip().startswith(("[", "*")) else ""
    return guard + text + r" \\"


def as_latex(table: TableText) -> str:
    view = view_of(table)
    columns = view.columns
    caption = f"{view.title}. {view.note}".strip() if view.title else view.note
    lines = [
        r"% Needs the booktabs and adjustbox packages.",
        r"\begin{table}",
        r"\centering",
        rf"\caption{{{_escape(caption)}}}",
        rf"\label{{tab:{view.label}}}",
        r"\smallskip",
        r"\begin{adjustbox}{max width=\linewidth, max totalheight=0.8\textheight}",
        rf"\begin{{tabular}}{{{' '.join(map(_alignment, columns))}}}",
        r"\toprule",
        _line([_across(column, _escape(column.heading)) for column in columns]),
        r"\midrule",
        *(_line([*map(_cell, columns, entries)]) for entries in view.lines()),
        r"\bottomrule",
        r"\end{tabular}",
        r"\end{adjustbox}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"
