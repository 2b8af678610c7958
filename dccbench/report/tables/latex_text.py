"""Any text as LaTeX that compiles with no package, under pdflatex too."""

import unicodedata

_GREEK = "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ"
_MATH = {
    **{"±": "pm", "×": "times", "÷": "div", "·": "cdot", "≤": "leq", "≥": "geq", "≠": "neq", "≈": "approx"},
    **{"→": "to", "←": "gets", "↑": "uparrow", "↓": "downarrow", "∞": "infty", "√": "surd", "⊙": "odot"},
    **{"⊗": "otimes", "⊕": "oplus", "\u2113": "ell"},
    **{
        letter: name.lower() if letter.islower() else name.title()
        for letter in _GREEK
        for name in [unicodedata.name(letter).split()[-1].replace("LAMDA", "LAMBDA")]
    },
}
_COMMANDS = {
    **{"\\": "textbackslash", "~": "textasciitilde", "^": "textasciicircum", "|": "textbar", "…": "dots"},
    **{"<": "textless", ">": "textgreater", "†": "dag", "‡": "ddag", "§": "S", "¶": "P"},
    **{"ß": "ss", "ø": "o", "Ø": "O", "ł": "l", "Ł": "L", "æ": "ae", "Æ": "AE", "œ": "oe", "\u0131": "i"},
}
_ESCAPES = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[]*"},  # a line break would take these as options
    **{character: f"$\\{name}$" for character, name in _MATH.items()},
    **{character: f"\\{name}{{}}" for character, name in _COMMANDS.items()},
    **{"−": "$-$", "°": r"$^\circ$", "²": "$^2$", "³": "$^3$", "–": "--", "—": "---"},
    **{"\u2018": "`", "\u2019": "'", "“": "``", "”": "''"},
}
# Unicode's combining accents, and TeX's.
_ACCENTS = dict(
    zip(
        "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327",
        "`'^~=u.\"rHvc",
        strict=True,
    )
)


def escape(text: str) -> str:
    return "".join(map(_character, unicodedata.normalize("NFC", text)))


def _character(character: str) -> str:
    if character in _ESCAPES:
        return _ESCAPES[character]
    if character.isascii() or not character.isprintable():
        return character if character.isprintable() else " "
    plain = unicodedata.normalize("NFKD", character)
    if plain[0].isascii() and plain[0].isalpha() and plain[1:] in _ACCENTS:
        return f"\\{_ACCENTS[plain[1:]]}{{{plain[0]}}}"
    if all(each.isascii() or each in _ESCAPES for each in plain):
        return escape(plain)
    # XeLaTeX and LuaLaTeX can set it, given a font. pdflatex would stop.
    return rf"\ifdefined\Umathchar {character}\else{{[U+{ord(character):04X}]}}\fi\allowbreak{{}}"
