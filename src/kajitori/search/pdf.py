"""This module extracts a PDF's text, page by page, with the line breaks of its layout taken out."""

from __future__ import annotations

import contextlib
import re
import threading
import unicodedata
from collections.abc import Iterator

import pypdfium2

from kajitori.core.text import mend
from kajitori.sandbox.paths import Unreadable
from kajitori.search.documents import BULLET, Block, Document, lines_of, unwrap

MAX_PAGES = 5_000

# PDFium is not thread-safe, even across documents. Everything is closed under the lock too, since the
# garbage collector could do it from any thread.
_pdfium = threading.Lock()
_CLAUSE = re.compile(r"[A-Z]{0,2}\.?\d+(\.\d+)+\.? +[^a-z]|[A-Z]\.\d+ |第.{1,4}[章条節]\s")
# PDFium marks the hyphen of a word broken across lines with U+0002 or U+FFFE.
_HYPHENATION = re.compile("[\x02\ufffe\u00ad]\n?|(?<=[a-z])[\u2010\u2011]\n(?=[a-z])")
_SENTENCE_ENDS = (".", "。", ":", "：", "!", "?", "！", "？")


def pdf_document(path: str, content: bytes) -> Document:
    with _pdfium:
        pages = _page_texts(path, content)
    paragraphs = [list(_paragraphs(page)) for page in pages]
    if not any(paragraphs):
        raise Unreadable(path, "is a PDF without text, probably a scan; run OCR on it")
    blocks = [
        Block("text", paragraph, number, number)
        for number, page in enumerate(paragraphs, 1)
        for paragraph in page
    ]
    return Document(["\n".join(page) or "(no text on this page)" for page in paragraphs], blocks, "page")


def _page_texts(path: str, content: bytes) -> list[str]:
    try:
        with contextlib.closing(pypdfium2.PdfDocument(content)) as pdf:
            if len(pdf) > MAX_PAGES:
                raise Unreadable(path, f"is over the limit of {MAX_PAGES:,} pages; split it")
            texts = []
            for number in range(len(pdf)):
                with contextlib.closing(pdf[number]) as page, contextlib.closing(page.get_textpage()) as text:
                    texts.append(mend(text.get_text_bounded()))
            return texts
    except pypdfium2.PdfiumError as error:
        if error.err_code in (pypdfium2.raw.FPDF_ERR_PASSWORD, pypdfium2.raw.FPDF_ERR_SECURITY):
            raise Unreadable(path, "is an encrypted PDF; save a copy without the password") from None
        raise Unreadable(path, "is a broken PDF") from None


def _paragraphs(page: str) -> Iterator[str]:
    """Yields a page's paragraphs. A PDF has only lines.
    One goes on in the next if it fills its column and the next starts no item."""
    text = _HYPHENATION.sub("", page.replace("\r\n", "\n").replace("\x00", ""))
    lines = [line.strip() for line in lines_of(text.replace("\u2011", "-")) if line.strip()]
    widths = [_width(line) for line in lines]
    full = sorted(widths)[len(widths) * 4 // 5] if widths else 0
    paragraph: list[str] = []
    for line, width in zip(lines, widths, strict=True):
        if paragraph and (BULLET.match(line) or _CLAUSE.match(line)):
            yield unwrap(paragraph)
            paragraph = []
        paragraph.append(line)
        if width < full * (0.9 if line.endswith(_SENTENCE_ENDS) else 0.6):
            yield unwrap(paragraph)
            paragraph = []
    if paragraph:
        yield unwrap(paragraph)


def _width(line: str) -> int:
    return len(line) + sum(unicodedata.east_asian_width(letter) in "WF" for letter in line)
