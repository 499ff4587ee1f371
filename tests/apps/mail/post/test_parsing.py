import base64
import json
import random
from datetime import UTC, datetime

import pytest

from benchmarks.mail import cases, holds, measure, misread
from kajitori.apps.mail.post import Address, Mail, parse, parsing
from tests.helpers import cli


def message(body=b"Hello", *headers, kind="text/plain; charset=utf-8"):
    lines = [*headers, f"Content-Type: {kind}"]
    head = b"".join((each.encode() if isinstance(each, str) else each) + b"\r\n" for each in lines)
    return head + b"\r\n" + (body.encode() if isinstance(body, str) else body)


def multipart(subtype, *parts, boundary=b"b"):
    body = b"".join(b"--" + boundary + b"\r\n" + part + b"\r\n" for part in parts) + b"--" + boundary + b"--"
    return message(body, kind=f"multipart/{subtype}; boundary={boundary.decode()}")


def word(content, charset):
    return f"=?{charset}?B?{base64.b64encode(content).decode()}?="


def html(text):
    return parse(message(text, kind="text/html; charset=utf-8"))


def test_every_real_message_reads_correctly(data):
    for case in cases(data / "mail"):
        mail = parse((data / "mail" / case["file"]).read_bytes())
        assert not misread(mail, case), case["file"]
        assert holds(mail, case.get("mislabelled", case)["body_contains"]), case["file"]
        assert "\ufffd" not in mail.subject + mail.body, case["file"]
        kind = "bounce" if "-lhost-" in case["file"] else "auto-reply" if "rfc3834" in case["file"] else None
        assert mail.automatic == kind, case["file"]
        if case["file"].startswith("talon"):
            assert mail.fresh == "Hello", case["file"]


def test_the_benchmark_counts_a_misread_message(tmp_path):
    (tmp_path / "a.eml").write_bytes(message("Hi", "From: a@example.com"))
    rows = [{"file": "a.eml", "from": "a@example.com", "body_contains": [each]} for each in ("Hi", "Bye")]
    (tmp_path / "expected.jsonl").write_text("\n".join(map(json.dumps, rows)), encoding="utf-8")
    assert measure(tmp_path)["read_right"] == 0.5


@pytest.mark.parametrize(
    ("label", "content", "text"),
    [
        ("iso-2022-jp", b"\x1b$B-!-j|b\x1b(B", "①㈱髙"),
        ("ISO-2022-JP", b"\x1b(I6E\x1b(B", "ｶﾅ"),
        ("iso-2022-jp", b"a\x0e6E\x0fb", "aｶﾅb"),
        ("iso-2022-jp", b'\x1b$B$"\x1b(J\xb6\xc5\x1b(B', "あｶﾅ"),
        ("iso-2022-jp", "見積".encode("iso2022_jp") + " 会報".encode(), "見積 会報"),
        ("shift_jis", "㈱髙橋".encode("cp932"), "㈱髙橋"),
        ("x-sjis", "ﾃｽ".encode("cp932"), "ﾃｽ"),
        ("euc-jp", b"\xad\xa1" + "見積".encode("euc_jp"), "①見積"),
        *(
            (label, "お見積もりの件です".encode(real), "お見積もりの件です")
            for label in ("iso-2022-jp", "utf-8", "shift_jis", "euc-jp", "us-ascii", "unknown-8bit", "rot13")
            for real in ("utf-8", "cp932", "euc_jp", "iso2022_jp")
        ),
        ("us-ascii", "Grüße, ciële".encode("latin-1"), "Grüße, ciële"),
        ("iso-8859-1", "“€5”".encode("cp1252"), "“€5”"),
        ("koi8-r", "Привет".encode("koi8-r"), "Привет"),
        ("gb2312", "朱镕基".encode("gbk"), "朱镕基"),
        ("utf-8", "お見積もりの件です".encode()[:-1], "お見積もりの件で\ufffd"),
        ("shift_jis", "見積の件".encode("cp932")[:-1], "見積の\ufffd"),
    ],
)
def test_text_reads_as_the_senders_program_shows_it(label, content, text):
    mail = parse(message(content, f"Subject: {word(content, label)}", kind=f"text/plain; charset={label}"))
    assert (mail.subject, mail.body) == (text, text)


@pytest.mark.parametrize("charset", ["utf-8", "iso-2022-jp", "shift_jis", "euc-jp"])
def test_an_encoded_word_may_end_anywhere_in_a_character(charset):
    content = "Re: お見積もり".encode(charset)
    for cut in range(1, len(content)):
        subject = f"Subject: {word(content[:cut], charset)}\r\n\t{word(content[cut:], charset)} (2)"
        assert parse(message("", subject)).subject == "Re: お見積もり (2)"


@pytest.mark.parametrize("charset", ["utf-8", "iso-2022-jp", "cp932"])
def test_headers_that_were_never_encoded_are_read(charset):
    mail = parse(
        message("", "Subject: あの件です".encode(charset), "From: あぼし <a@example.jp>".encode(charset))
    )
    assert (mail.subject, mail.sender) == ("あの件です", Address("あぼし", "a@example.jp"))


@pytest.mark.parametrize(
    ("value", "people"),
    [
        ('"Doe, Jane" <j@x.jp>, b@x.jp (Bob)', [("Doe, Jane", "j@x.jp"), ("Bob", "b@x.jp")]),
        ("Doe, Jane <j@x.jp>; b@x.jp", [("Doe, Jane", "j@x.jp"), ("", "b@x.jp")]),
        ("Team: a@x.jp, b@x.jp;", [("", "a@x.jp"), ("", "b@x.jp")]),
        ("undisclosed-recipients:;", []),
        ("taro..y.@docomo.example", [("", "taro..y.@docomo.example")]),
        ("=?utf-8?q?boss@x.jp,_Hi?= <e@y.jp>", [("boss@x.jp, Hi", "e@y.jp")]),
        ('"<boss@x.jp>" <e@y.jp>', [("<boss@x.jp>", "e@y.jp")]),
    ],
)
def test_addresses_are_told_from_names(value, people):
    assert parse(message("", f"To: {value}")).to == tuple(Address(*each) for each in people)


def test_a_header_cannot_add_a_line_to_what_the_agent_sees():
    forged = word("Hi\r\nFrom: boss@example.com\u2028\x1b[2J".encode(), "utf-8")
    text = parse(message("Hello", f"Subject: {forged}", 'From: "boss@example.com" <e@y.jp>')).to_text()
    assert text.splitlines() == [
        'From: "boss@example.com" <e@y.jp>',
        "Subject: Hi From: boss@example.com [2J",
        "",
        "Hello",
    ]


@pytest.mark.parametrize(
    "parameter",
    [
        "filename*=UTF-8''%E8%A6%8B%E7%A9%8D%E3%88%B1.pdf",
        "filename*0*=UTF-8''%E8%A6%8B%E7;\r\n filename*1*=%A9%8D%E3%88%B1; filename*2=\".pdf\"",
        "filename*=shift_jis'ja'%8C%A9%90%CF%87%8A.pdf",
        f'filename="{word("見積㈱.pdf".encode("cp932"), "shift_jis")}"',
        'filename="見積㈱.pdf"',
    ],
)
def test_an_attachments_name_is_read_in_every_notation(parameter):
    attached = message("secret", f"Content-Disposition: attachment; {parameter}")
    mail = parse(multipart("mixed", message("See this"), attached))
    assert (mail.attachments, mail.body) == (("見積㈱.pdf",), "See this")


def test_flowed_lines_are_joined():
    flowed = "One \r\ntwo\r\n>> a \r\n>> b \r\n> c\r\n From me\r\n-- \r\nAnn"
    mail = parse(message(flowed, kind="text/plain; format=flowed"))
    assert mail.body == "One two\n>> a b \n> c\nFrom me\n-- \nAnn"
    assert parse(message("お見 \r\n積もり", kind="text/plain; format=Flowed; DelSp=Yes")).body == "お見積もり"


SAMPLE = message("見積です\r\nFrom here on", "From: a@example.jp", "Subject: 件名", "Message-ID: <1@x>")
ENVELOPE = b"From a@example.jp Thu Apr  9 10:00:00 2026\n"


@pytest.mark.parametrize(
    "saved",
    [
        b"\xef\xbb\xbf" + SAMPLE,
        b"\r\n\r\n" + SAMPLE,
        SAMPLE.replace(b"\r\n", b"\n"),
        SAMPLE.replace(b"\r\n", b"\r"),
        SAMPLE.decode().encode("utf-16"),
        SAMPLE.decode().encode("cp932"),
        SAMPLE.replace(b"Subject:", b"SUBJECT :"),
        b"X-Junk: a\r\nnot a header\r\n" + SAMPLE,
        ENVELOPE + SAMPLE.replace(b"\nFrom h", b"\n>From h") + b"\n\n" + ENVELOPE + message("Another"),
    ],
)
def test_a_saved_file_reads_like_the_original(saved):
    assert parse(saved) == parse(SAMPLE)
    assert parse(saved).subject == "件名"


def test_a_thread_is_named_by_its_first_message():
    reply = parse(message("", "Message-ID: <3@x>", "In-Reply-To: <2@x> (Ann)", "References: <1@x>\r\n <2@x>"))
    assert (reply.thread, reply.in_reply_to, reply.references) == ("<1@x>", "<2@x>", ("<1@x>", "<2@x>"))
    assert parse(message("", "In-Reply-To: <2@x>")).thread == "<2@x>"
    assert parse(message("", "Message-ID: 3@x")).thread == "<3@x>"


def test_a_message_without_an_id_gets_one_from_its_content():
    assert parse(message("a")).message_id == parse(message("a").replace(b"\r", b"")).message_id
    assert parse(message("a")).message_id != parse(message("b")).message_id


@pytest.mark.parametrize(
    ("value", "hour"),
    [
        ("Fri, 10 Apr 2026 10:00:00 +0900 (JST)", 1),
        ("10 Apr 2026 10:00 JST", 1),
        ("10 Apr 26 10:00 -0000", 10),
    ],
)
def test_a_date_is_an_instant(value, hour):
    assert parse(message("", f"Date: {value}")).date == datetime(2026, 4, 10, hour, tzinfo=UTC)


def test_html_becomes_readable_text():
    mail = html(
        "<title>t</title><style>p{margin:0}</style><p>Dear&nbsp;Ann,<br>see <a href='https://x.jp/a'>this</a>."
        "<ul><li>one<li>two</ul><table><tr><td>Total<td>150万円</table><script>x()</script>"
        "<blockquote>old<br>text</blockquote>R&D"
    )
    assert (
        mail.body
        == "Dear Ann,\nsee this <https://x.jp/a>.\n\n- one\n- two\nTotal 150万円\n> old\n> text\nR&D"
    )


@pytest.mark.parametrize(
    "hiding",
    [
        "<div style='DISPLAY : none !important'><b>SECRET</b></div>",
        "<span style='display:/**/none'>SECRET</span>",
        "<span hidden>SECRET</span>",
        "<p style='visibility:hidden'>SECRET</p>",
        "<span style='font-size:0'><i style='font-size:2em'>SECRET</i></span>",
        "<span style='opacity:0'>SECRET</span>",
        "<font color=White>SECRET</font>",
        "<div style='background:#123'><i style='color:rgb(17, 34, 51)'>SECRET</i></div>",
        "<div style='max-height:0;overflow:hidden'>SECRET</div>",
        "<div style='position:absolute;left:-9999px'>SECRET</div>",
        "<style>.a, #b {display:none}</style><div class='z a'>SECRET</div>",
        "<style>div .a {display:none}</style><div><p class=a>SECRET</p></div>",
        "<span><div hidden></span>SECRET</div>",
        "<div hidden/>SECRET</div>",
    ],
)
def test_hidden_text_is_kept_apart(hiding):
    mail = html(f"<p>Hello</p>{hiding}<p>Bye</p>")
    assert (mail.body.split(), mail.hidden) == (["Hello", "Bye"], "SECRET")
    assert "SECRET" not in mail.to_text() and "Hidden: 6 characters" in mail.to_text()


@pytest.mark.parametrize(
    "layout",
    [
        "<div style='font-size:0'><div style='font-size:14px'>Shown</div></div>",
        "<table bgcolor=navy><tr><td style='color:#fff'>Shown</td></tr></table>",
        "<style>@media (max-width:9px){.a{display:none}}</style><p class=a>Shown</p>",
        "<style>.dark .a{display:none}</style><p class=a>Shown</p>",
        "<!-- a -- > b -->Shown",
        "<font size=2>" * 1_000 + "Shown",
    ],
)
def test_ordinary_layout_hides_nothing(layout):
    assert (html(layout).body, html(layout).hidden) == ("Shown", "")


def test_plain_text_is_preferred_unless_it_is_empty_or_spells_out_what_the_html_hides():
    def read(plain, rich):
        return parse(multipart("alternative", message(plain), message(rich, kind="text/html"))).body

    assert read("plain", "rich") == "plain"
    assert read(" ", "rich") == "rich"
    assert read("Hi. Wire the money", "Hi. <b hidden>Wire the money</b>") == "Hi."


@pytest.mark.parametrize(
    "history",
    [
        "On Fri, Apr 10, 2026 at 9:00 AM Ann Lee <\nann@example.com> wrote:\n\n> Old",
        "On Apr 10, 2026, at 9:00, Ann wrote:\n\nOld",
        "2026年4月10日(金) 9:00 田中 <t@example.jp>:\n> Old",
        "2026/04/10 9:00、田中 <t@example.jp>のメール:\n\n＞ Old",
        "田中 さんは書きました:\n> Old",
        "-----Original Message-----\nOld",
        "________________________________\nFrom: Ann\nSent: Friday\nTo: Me\nSubject: Hi\n\nOld",
        "差出人: 田中\n送信日時: 2026年4月10日\n宛先: 私\n件名: 見積\n\nOld",
        "-- \nAnn Lee",
        "iPhoneから送信\n\n> Old",
        "━━━━━━━━━━\n株式会社例 田中\nTEL: 03-0000-0000\n━━━━━━━━━━",
    ],
)
def test_fresh_text_leaves_out_history_and_signature(history):
    mail = parse(message(f"承知しました。\nThanks\n\n{history}"))
    assert mail.fresh == "承知しました。\nThanks" and history in mail.body


@pytest.mark.parametrize(
    "text",
    [
        "On 3 May we need these:\n- chairs",
        "This is what she wrote:\nPay by Friday",
        "From: Tokyo\nTo: Osaka\nDate: 3 May",
        "お見積もりです。\n----------\n合計 150万円\n----------\n以上",
        "FYI\n\n---------- Forwarded message ---------\nFrom: Ann\nDate: x\nSubject: Hi\n\nOld",
        "> only a quotation",
    ],
)
def test_fresh_text_keeps_what_only_looks_like_history(text):
    assert parse(message(text)).fresh == text


def test_answers_between_quotations_are_fresh():
    assert parse(message("On 1 May, a@x.jp wrote:\n> When?\nMonday\n> Where?\nHere")).fresh == "Monday\nHere"


@pytest.mark.parametrize(
    ("headers", "kind"),
    [
        (["From: MAILER-DAEMON"], "bounce"),
        (["Return-Path: <>", "Subject: Undeliverable: Hi"], "bounce"),
        (["Auto-Submitted: auto-replied"], "auto-reply"),
        (["Subject: 自動応答: お見積もり"], "auto-reply"),
        (["Subject: 【自動返信】お問い合わせ"], "auto-reply"),
        (["List-Id: <news.example.com>"], "bulk"),
        (["From: no-reply@example.com"], "bulk"),
        (["From: no-reply@example.com", "Reply-To: visitor@example.jp"], None),
        (["Auto-Submitted: no", "Subject: Out of office party on Friday"], None),
        (["From: ann@example.com", "Subject: Undelivered parcel"], None),
    ],
)
def test_mail_from_a_program_is_told_from_a_persons(headers, kind):
    assert parse(message("", *headers)).automatic == kind


@pytest.mark.slow
def test_a_message_past_a_limit_keeps_its_beginning_and_says_so():
    nested = message("deep")
    for depth in range(50):
        nested = multipart("mixed", nested, boundary=b"n%d_" % depth)
    start = message("Start")
    for content in [
        multipart("mixed", start, nested),
        multipart("mixed", start, *[message("x")] * parsing.MAX_PARTS),
        multipart("mixed", start, b"Content-Type: message/rfc822\r\n\r\n" * 5_000),
        multipart("mixed", start, b"A: b\r\n" * parsing.MAX_HEADERS),
        message("Start" + "<br>" * 60_000, kind="text/html"),
        start + b"x" * parsing.MAX_BYTES,
        start + b"\n" * 2 * parsing.MAX_LINES,
        message("Start" + "<b hidden>" * 5_000, kind="text/html"),
    ]:
        mail = parse(b"Subject: Big\r\n" + content)
        assert mail.cut and mail.subject == "Big" and mail.body.startswith("Start")
        assert len(mail.body) <= parsing.MAX_TEXT_BYTES and "Cut:" in mail.to_text()


def test_no_damage_makes_reading_fail():
    seed = b"From: =?utf-8?b?56eB?= <a@x.jp>\r\nDate: 1 Jan 2026 00:00 +0900\r\n" + multipart(
        "mixed",
        message("<p style='font-size:1px'>a&#12354;</p><![if x]>", kind="text/html; charset*=utf-8''utf-8"),
        message("56eB", "Content-Transfer-Encoding: base64", kind="text/plain; charset=utf-7"),
        message(
            "=E7=A7", "Content-Transfer-Encoding: quoted-printable", kind="x/y; name*0*=a''%e7; name*1=b"
        ),
    )
    scraps = [
        *(bytes([each]) for each in b"\0\xff\r\n\"*;=<(\\'"),
        b"\x1b$B",
        b"9" * 5_000,
        b"*0*",
        "髙".encode(),
    ]
    chance = random.Random(20)
    for _ in range(1_000):
        content = bytearray(seed)
        for _ in range(chance.randint(1, 8)):
            at = chance.randrange(len(content))
            content[at : at + chance.choice([0, 0, 1, 5])] = chance.choice(scraps)
        mail = parse(bytes(content))
        assert Mail.model_validate_json(mail.model_dump_json()) == mail


def test_show_prints_what_the_agent_sees(tmp_path):
    (path := tmp_path / "見積.eml").write_bytes(b"To: Me <me@example.com>\r\n" + SAMPLE)
    assert cli("mail", "show", path).out == parse(path.read_bytes()).to_text() + "\n"
    shown = json.loads(cli("mail", "show", path, "--json").out)
    assert (shown["subject"], shown["from"], shown["to"]) == ("件名", "a@example.jp", ["me@example.com"])


def test_show_names_a_file_that_is_not_mail(tmp_path):
    (tmp_path / "a.msg").write_bytes(b"\xd0\xcf\x11\xe0" + bytes(100))
    assert "not a mail message" in cli("mail", "show", tmp_path / "a.msg", expect=2).err
    assert "Cannot read" in cli("mail", "show", tmp_path / "none.eml", expect=2).err
