"""Bytes into text, for any file that a user wrote."""

import logging
import re

import chardet

from qarl.errors import QarlError

log = logging.getLogger(__name__)

# Only one code page is offered, since a few accents are too little to tell code pages apart.
_WESTERN = "cp1252"
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", _WESTERN)

# What another alphabet, or UTF-8 with a damaged byte, looks like when it is read as Western text.
_GARBLED = re.compile(rb"[\x80-\xff]{4}|[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}")


def decode_text(label: str, data: bytes) -> str:
    """The text of a file, with no byte-order mark and with `\\n` line ends.

    `label` names the file in messages.
    """
    detected = chardet.detect(
        data,
        max_bytes=len(data) + 1,
        include_encodings=_ENCODINGS,
        no_match_encoding="utf-8",
        compat_names=False,
    )
    encoding = detected["encoding"] or "utf-8"  # chardet names none for bytes that look binary.
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError:
        raise _not_text(label, data) from None
    if encoding == _WESTERN and not text.isascii():
        if _GARBLED.search(data):
            raise _not_text(label, data)
        log.warning(
            "%s is not UTF-8, and is read as Windows-1252. Check the text on line %d.",
            label,
            _first_bad_line(data),
        )
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _not_text(label: str, data: bytes) -> QarlError:
    place = f"{label}, line {_first_bad_line(data)}"
    return QarlError(f"{place}: this is not UTF-8 or UTF-16 text. Save the file as text, in UTF-8.")


def _first_bad_line(data: bytes) -> int:
    """The number of the first line that is not UTF-8."""
    good_start = data.decode("utf-8", "replace").partition("\ufffd")[0]
    return good_start.count("\n") + 1
