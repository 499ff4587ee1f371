import cProfile
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from kajitori.core.text import estimate_tokens
from kajitori.sandbox.paths import Unreadable
from kajitori.search import markdown
from kajitori.search.chunks import CHUNK_TOKENS, chunks
from kajitori.search.extract import extract


def cut(name, content):
    return list(chunks(extract(name, content.encode() if isinstance(content, str) else content)))


def text_of(name, content):
    return "\n".join(chunk.text for chunk in cut(name, content))


def pdf(*pages, trailer=""):
    """Each page is a list of lines, set in a Japanese font that readers supply themselves."""
    font = (
        "<</Type/Font/Subtype/Type0/BaseFont/HeiseiMin-W3/Encoding/UniJIS-UCS2-H/DescendantFonts[<</Type/Font"
        "/Subtype/CIDFontType0/BaseFont/HeiseiMin-W3/CIDSystemInfo<</Registry(Adobe)/Ordering(Japan1)"
        "/Supplement 2>>/FontDescriptor<</Type/FontDescriptor/FontName/HeiseiMin-W3/Flags 6>>>>]>>"
    )
    latin = "<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>"
    kids = " ".join(f"{3 + 2 * at} 0 R" for at in range(len(pages)))
    objects = ["<</Type/Catalog/Pages 2 0 R>>", f"<</Type/Pages/Kids[{kids}]/Count {len(pages)}>>"]
    for lines in pages:
        shown = [
            f"/L 10 Tf ({line}) Tj T*"
            if line.isascii()
            else f"/J 10 Tf <{line.encode('utf-16-be').hex()}> Tj T*"
            for line in lines
        ]
        stream = f"BT 14 TL 20 700 Td {' '.join(shown)} ET"
        objects += [
            f"<</Type/Page/Parent 2 0 R/MediaBox[0 0 600 800]/Contents {len(objects) + 2} 0 R"
            f"/Resources<</Font<</J {font}/L {latin}>>>>>>",
            f"<</Length {len(stream)}>>\nstream\n{stream}\nendstream",
        ]
    body = "".join(f"{number} 0 obj\n{text}\nendobj\n" for number, text in enumerate(objects, 1))
    return f"%PDF-1.4\n{body}trailer\n<</Root 1 0 R{trailer}>>\n%%EOF".encode()


GUIDE = """\
# Travel

## Hotels {#hotels}

The **limit** is in [the form](https://example.com/a_(b)) <!-- check --> and
in `a*b*[c](d)`.

```sh
# not a heading
claim --hotel
```

### Tokyo

| City | Limit |
|------|-------|
| Tokyo | 18000 |

Trains
------

* Keep receipts
"""


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_markdown_chunks_follow_headings_and_lose_their_markup(newline):
    found = cut("a.md", GUIDE.replace("\n", newline))
    assert [(chunk.title, chunk.headings, chunk.place, chunk.text) for chunk in found] == [
        (
            "Travel",
            ("Hotels",),
            "lines 5-10",
            "The limit is in the form and in `a*b*[c](d)`.\n# not a heading\nclaim --hotel",
        ),
        ("Travel", ("Hotels", "Tokyo"), "lines 15-17", "City | Limit\nTokyo | 18000"),
        ("Travel", ("Trains",), "line 22", "- Keep receipts"),
    ]


def test_text_that_only_looks_like_markup_is_kept():
    line = "Use List<String>, 2 * 3 * 4, a[0][1], snake_case_name and ?a=1&copy=2."
    assert text_of("a.md", line) == line


@pytest.mark.parametrize(
    "line", ["`a*b` and [c]", "`a`` [b](c) `", "` a ` b", "`{#a}` b {#c}", "[![a](b)](c) `d`", "[a[b[c]]](d)"]
)
def test_a_line_reads_alike_with_and_without_other_markup_beside_it(line):
    assert text_of("a.md", f"**Note** {line}") == f"Note {text_of('a.md', line)}"


def test_an_embedded_picture_leaves_only_its_description():
    assert text_of("a.md", f"![A map](data:image/png;base64,{'A' * 50_000}) of Kobe") == "A map of Kobe"


def test_a_heading_with_nothing_under_it_can_still_be_found():
    assert text_of("a.md", "# Call Tanaka\n# Buy milk\n") == "Call Tanaka\nBuy milk"


def test_wrapped_japanese_is_joined_without_a_space():
    assert text_of("a.md", "お見\n積もり\nis here") == "お見積もり is here"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32", "cp932"])
@pytest.mark.parametrize("name", ["a.md", "a.txt", "a.py", "a.csv", "a.html"])
def test_a_file_is_read_in_the_encodings_that_editors_save(name, encoding):
    assert text_of(name, "㈱髙橋の見積\r\n".encode(encoding)) == "㈱髙橋の見積"


def test_a_stray_nul_does_not_lose_the_file():
    assert text_of("a.md", b"a\x00b `c`") == "a\ufffdb `c`"


def test_colour_codes_do_not_stick_to_words():
    assert text_of("a.log", "\x1b[31mERROR\x1b[0m disk") == "ERROR disk"


def test_lines_are_numbered_as_an_editor_does():
    assert cut("a.py", "a\u2028b\x0cc\nlast")[0].place == "lines 1-2"


def test_every_chunk_of_a_table_starts_with_its_header_and_not_with_its_title():
    rows = "".join(f'City {number};{number};"two\nlines"\n' for number in range(300))
    found = cut("a.csv", f"Hotel limits;;\n\ncity;limit;note\n{rows}")
    assert len(found) > 2
    assert all(chunk.text.startswith("city;limit;note\nCity ") for chunk in found[1:])
    assert found[-1].text.endswith('City 299;299;"two lines"')


def test_a_long_line_is_cut_and_each_piece_says_where_it_starts():
    line = ",".join(f'{{"id":{number}}}' for number in range(2000))
    found = cut("a.json", line)
    assert "".join(chunk.text.replace("\n", "") for chunk in found) == line
    assert all(estimate_tokens(chunk.text) <= CHUNK_TOKENS * 1.5 for chunk in found)
    assert line[int(found[2].place.removeprefix("line 1+")) :].startswith(found[2].text[:50])


def test_html_gives_its_content_without_navigation_scripts_or_comments():
    page = """<title>Guide</title><nav>Home</nav><script>var x</script><style>p {}</style>
        <h2>Hotels</h2><!-- draft --><p>The <b>limit</b> is &lt;5&gt;.<p hidden>old
        <ul><li><p>one<li>two</ul><pre>a\n  b</pre>
        <table><tr><th>City<th>Limit<tr><td><p>Tokyo<td>18000</table><footer>Legal</footer>"""
    [chunk] = cut("a.html", page)
    assert (chunk.title, chunk.headings, chunk.kinds) == ("Guide", ("Hotels",), "TTTCCHR")
    assert chunk.text == "The limit is <5>.\n- one\n- two\na\n  b\nCity | Limit\nTokyo | 18000"


@pytest.mark.parametrize(
    ("declaration", "encoding", "text"),
    [
        ("<meta charset=Shift_JIS>", "cp932", "㈱髙"),
        ('<meta http-equiv="Content-Type" content="text/html; charset=euc-jp">', "euc_jp", "見積"),
        ("<meta charset='iso-2022-jp'>", "iso2022_jp", "見積"),
        ('<?xml version="1.0" encoding="iso-8859-1"?>', "cp1252", "“résumé”"),
        ("<meta charset=shift_jis>", "utf-16", "見積"),
        ("<meta charset=nonsense>", "utf-8", "見積"),
    ],
)
def test_html_is_read_in_its_declared_charset(declaration, encoding, text):
    assert text_of("a.html", f"{declaration}<p>{text}".encode(encoding)) == text


def test_deeply_nested_html_is_read():
    assert text_of("a.html", "<div>" * 3000 + "deep") == "deep"


def test_a_pdf_has_pages_and_its_broken_words_are_mended():
    content = pdf(
        ["この文書は組み込み機器のセキュリテ", "ィを扱います。"], [], ["The limit is", "18000 yen."]
    )
    assert [(chunk.place, chunk.text) for chunk in cut("a.pdf", content)] == [
        ("page 1", "この文書は組み込み機器のセキュリティを扱います。"),
        ("page 3", "The limit is 18000 yen."),
    ]


def test_pdfs_may_be_read_from_several_threads():
    files = [pdf(*[[f"File {number}"]] * 5) for number in range(40)]
    with ThreadPoolExecutor(8) as pool:
        texts = list(pool.map(lambda content: cut("a.pdf", content)[4].text, files))
    assert texts == [f"File {number}" for number in range(40)]


def test_real_pdfs_read_as_whole_words(data):
    english, japanese = (
        data / "docs/pdf" / name for name in ("asvs-5.0-webrtc-en.pdf", "asvs-4.0.1-iot-ja.pdf")
    )
    assert "many functional languages" in text_of("a.pdf", english.read_bytes())
    assert "複雑なパスワードによって" in text_of("a.pdf", japanese.read_bytes())


LOCKED = f"/ID[<00><00>]/Encrypt<</Filter/Standard/V 1/R 2/P -4/O<{'11' * 32}>/U<{'22' * 32}>>>"


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.pdf", pdf(["secret"], trailer=LOCKED), "encrypted"),
        ("a.pdf", pdf([], []), "scan"),
        ("a.pdf", b"%PDF-1.4 cut", "broken"),
        ("a.pdf", b"", "broken"),
        ("a.bin", random.Random(1).randbytes(5000), "binary"),
        ("a.txt", "no mark".encode("utf-16-le"), "UTF-16 without"),
        ("a.txt", "café au lait".encode("latin-1"), "save it as UTF-8"),
        ("a.docx", b"PK\x03\x04", "export it"),
        ("a.png", b"\x89PNG\r\n\x1a\n", "picture"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_gives_no_text_says_why(name, content, cause):
    with pytest.raises(Unreadable, match=cause):
        cut(name, content)


@pytest.mark.parametrize("name", ["a.md", "a.txt", "a.csv", "a.html", "a.py"])
def test_any_jumble_of_markup_gives_well_formed_chunks(name):
    marks = [
        "# ",
        "```",
        "`",
        "\n",
        "\n\n",
        "|",
        "---",
        "- ",
        "> ",
        "[",
        "](",
        ")",
        "*",
        "<p>",
        "<tr>",
        "<pre>",
    ]
    marks += [
        "<table>",
        "<!--",
        "-->",
        '"',
        ",",
        "word ",
        "語",
        "&#0;",
        "&#10;",
        "\\",
        ":::",
        "\t",
        "===",
        "\r",
    ]
    dice = random.Random(2)
    for _ in range(300):
        for chunk in cut(name, "".join(dice.choices(marks, k=dice.randrange(80)))):
            assert len(chunk.kinds) == len(chunk.text.split("\n"))


def test_markdown_as_japanese_is_typed_and_as_sites_extend_it():
    source = "#　経費\n\n**「至急」**です。[Foo][pkg.Foo] [1.0] __init__ 2*3*4\n\n"
    source += "!!! note\n\n    ```\n    *a*\n    ```\n"
    (chunk,) = cut("a.md", source)
    assert (chunk.title, chunk.text) == ("経費", "「至急」です。Foo [1.0] __init__ 2*3*4\n!!! note\n*a*")


@pytest.mark.parametrize("window", [8, 14, 50])
def test_markdown_is_cut_alike_wherever_the_parsers_windows_end(window, monkeypatch):
    source = (GUIDE + "\n```\n" + "# code\n" * 120 + "```\n\na | b\n-|-\n" + "1 | 2\n" * 120 + "\n") * 3
    whole = cut("a.md", source)
    monkeypatch.setattr(markdown, "_WINDOW_LINES", window)
    assert cut("a.md", source) == whole


@pytest.mark.slow
@pytest.mark.parametrize(
    "piece",
    ["[", "![a](", "*a ", "<!--", "> ```\nb\n", "- ", "|a" * 40 + "\n" + "|-" * 40 + "\n" + "|\n" * 40],
)
def test_the_work_on_hostile_markdown_grows_with_its_length(piece):
    def calls(times):
        profile = cProfile.Profile()
        profile.runcall(cut, "a.md", piece * max(times // len(piece), 1))
        return sum(entry.callcount for entry in profile.getstats())

    calls(10)
    assert calls(8_000) < 6 * calls(2_000)
