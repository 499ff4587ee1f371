import re
import socket
import subprocess
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from benchmarks.mail import cases, misread
from kajitori import UsageError
from kajitori.apps.mail.post import MailError, compose, imap, open_mailbox, parse, parsing, servers
from tests.mail_servers import USER, dovecot

FOREVER = 600  # longer than a test may take, so a wait that is not woken fails


def letter(number, text="Hello", sender="ann@example.com"):
    content = compose(
        sender=sender, to=[USER], subject=f"No. {number}", text=text, message_id=f"<{number}@x>"
    )
    return re.sub(rb"Date: [^\r]*", b"Date: %d Apr 2026 10:00 +0900" % (number + 1), content)


def subjects(mailbox, keys):
    return [mail.subject for _, mail in mailbox.read(keys)]


def use(monkeypatch, server):
    for name, value in server.env.items():
        monkeypatch.setenv(name, value)


@pytest.fixture(scope="module")
def shared_server():
    with dovecot(tls=True, special={"Sent": "出したもの", "Drafts": "書きかけ"}) as server:
        yield server


@pytest.fixture
def server(shared_server, monkeypatch):
    shared_server.user = f"{uuid.uuid4().hex}@example.com"
    use(monkeypatch, shared_server)
    return shared_server


@pytest.fixture(params=[pytest.param("imap", marks=pytest.mark.slow), "maildir", "eml"])
def place(request, tmp_path):
    """A mailbox's location, and how mail arrives in it."""
    if request.param == "imap":
        server = request.getfixturevalue("server")
        return server.url, server.deliver
    inbox = tmp_path / "new" if request.param == "maildir" else tmp_path
    inbox.mkdir(exist_ok=True)

    def deliver(content):
        (tmp_path / "arriving").write_bytes(content)
        (tmp_path / "arriving").rename(
            inbox / (uuid.uuid4().hex + (".EML" if request.param == "eml" else ""))
        )

    return str(tmp_path), deliver


def test_mail_is_listed_oldest_first_under_lasting_keys(place):
    location, deliver = place
    for number in range(5):
        deliver(letter(number))
    with open_mailbox(location) as mailbox:
        keys = mailbox.keys("inbox")
        assert mailbox.keys("sent") == []
    with open_mailbox(location) as mailbox:
        assert subjects(mailbox, keys) == [f"No. {number}" for number in range(5)]
        assert subjects(mailbox, [keys[3], "../../x", "inbox/1/1", keys[1]]) == ["No. 3", "No. 1"]


def test_search_finds_every_word_in_received_and_sent_mail(place):
    location, deliver = place
    deliver(letter(1, "お見積もりは150万円です。Renewal"))
    deliver(letter(2, 'Dinner (maybe) {5} a"b\\ 「件"名」'))
    with open_mailbox(location) as mailbox:
        mailbox.save("sent", letter(3, "見積書を送ります"))
        mailbox.save("drafts", letter(4, "見積"))

        def found(text, limit=10):
            return subjects(mailbox, mailbox.search(text, limit))

        assert found("見積") == ["No. 3", "No. 1"]
        assert found("見積", 1) == ["No. 3"]
        assert found("見積　renewal") == found("１５０万円") == ["No. 1"]
        for text in ["(maybe", "{5}", 'a"b\\', '件"名', "dinner\r\nmaybe"]:
            assert found(text) == ["No. 2"], text
        for text in ["", "*", 'x" OR ALL "', "x\r\nA1 LOGOUT", "\ud800"]:
            assert found(text) == [], text


def test_saving_twice_keeps_one_copy(place):
    with open_mailbox(place[0]) as mailbox:
        for content in [letter(1), letter(1, "Again"), letter(11), *[b"Subject: No id\r\n\r\nHi\r\n"] * 2]:
            mailbox.save("sent", content)
        assert subjects(mailbox, mailbox.keys("sent")) == ["No. 1", "No. 11", "No id"]
        assert mailbox.keys("inbox") == []
        assert mailbox.has_sent(parse(letter(11)).message_id) and not mailbox.has_sent("<no@example.com>")


@pytest.mark.slow
def test_a_wait_ends_when_mail_comes_or_the_mailbox_closes(place):
    location, deliver = place
    with ThreadPoolExecutor() as pool, open_mailbox(location) as mailbox:
        mailbox.keys("inbox")
        deliver(letter(1))
        assert len(mailbox.keys("inbox")) == 1  # another reader does not use the news up
        mailbox.wait(FOREVER)
        waiting = pool.submit(mailbox.wait, FOREVER)
        time.sleep(0.3)
        assert len(mailbox.keys("inbox")) == 1 and not waiting.done()
        deliver(letter(2))
        waiting.result(60)
        mailbox.wait(0.05)
        waiting = pool.submit(mailbox.wait, FOREVER)
        mailbox.close()
        waiting.result(60)


def test_only_the_beginning_of_an_oversize_message_is_read(place, monkeypatch):
    monkeypatch.setattr(parsing, "MAX_BYTES", 5_000)
    monkeypatch.setattr(parsing, "BEGINNING_BYTES", 1_000)
    monkeypatch.setattr(imap, "BATCH_BYTES", 2_000)
    location, deliver = place
    for number, text in enumerate(["Small", "A line\n" * 2_000, "Small"]):
        deliver(letter(number, text))
    with open_mailbox(location) as mailbox:
        read = [mail for _, mail in mailbox.read(mailbox.keys("inbox"))]
    assert [mail.cut for mail in read] == [False, True, False] and 0 < len(read[1].body) < 1_000


def test_real_mail_reads_the_same_through_a_server(server, data, monkeypatch):
    monkeypatch.setattr(imap, "BATCH_MESSAGES", 7)
    expected = cases(data / "mail")
    with server.client() as client:
        for case in expected:
            client.append("INBOX", (data / "mail" / case["file"]).read_bytes())
    with open_mailbox(server.url) as mailbox:
        for (_, mail), case in zip(mailbox.read(mailbox.keys("inbox")), expected, strict=True):
            assert not misread(mail, case), case["file"]


def test_reading_changes_no_flag_and_flags_change_no_key(server):
    for number in range(3):
        server.deliver(letter(number))
    with open_mailbox(server.url) as mailbox, server.client() as other:
        keys = mailbox.keys("inbox")
        assert len(subjects(mailbox, mailbox.search("hello", 5))) == 3
        assert server.flags() == [set()] * 3 and mailbox.owner == server.user
        other.select_folder("INBOX")
        other.add_flags([1], ["\\Seen"])
        other.delete_messages([2])
        assert mailbox.keys("inbox") == [keys[0], keys[2]]
        other.expunge()
        assert subjects(mailbox, keys) == ["No. 0", "No. 2"]


def test_a_key_of_a_rebuilt_folder_does_not_name_another_message(server):
    server.deliver(letter(1), "出したもの")
    with open_mailbox(server.url) as mailbox:
        old = mailbox.keys("sent")
        with server.client() as other:
            other.delete_folder("出したもの")
        server.deliver(letter(2), "出したもの")
        assert subjects(mailbox, old) == [] and subjects(mailbox, mailbox.keys("sent")) == ["No. 2"]


def test_a_draft_goes_to_the_folder_that_the_server_marks(server):
    server.deliver(letter(9), "Drafts")
    with open_mailbox(server.url) as mailbox:
        mailbox.save("drafts", letter(1))
    assert server.messages("書きかけ") == [letter(1)] and server.flags("書きかけ") == [{"\\Draft", "\\Seen"}]


def test_a_plain_server_is_polled_and_its_folders_found_by_name_or_made(monkeypatch):
    monkeypatch.setattr(imap, "POLL_SECONDS", 0.05)
    with dovecot(special={}, password="合言葉", extra="imap_capability = IMAP4rev1") as server:
        use(monkeypatch, server)
        server.deliver(letter(1), "送信済みアイテム")
        with ThreadPoolExecutor() as pool, open_mailbox(server.url) as mailbox:
            assert subjects(mailbox, mailbox.keys("sent")) == ["No. 1"]
            mailbox.save("drafts", letter(2))
            assert server.messages("Drafts") == [letter(2)]
            mailbox.keys("inbox")
            waiting = pool.submit(mailbox.wait, FOREVER)
            time.sleep(0.3)
            server.deliver(letter(3))
            waiting.result(60)


def test_a_mailbox_outlives_a_crash_of_its_server(monkeypatch):
    monkeypatch.setattr(imap, "POLL_SECONDS", 0.05)
    with dovecot() as server, ThreadPoolExecutor() as pool, open_mailbox(server.url) as mailbox:
        use(monkeypatch, server)
        server.deliver(letter(1))
        keys = mailbox.keys("inbox")
        waiting = pool.submit(mailbox.wait, FOREVER)
        time.sleep(0.3)
        server.stop()
        with pytest.raises(MailError, match=str(server.port)):
            open_mailbox(server.url).keys("inbox")
        server.start()
        server.deliver(letter(2))
        waiting.result(60)
        assert mailbox.keys("inbox")[:-1] == keys
        monkeypatch.setattr(imap, "is_loopback", lambda host: False)
        with pytest.raises(MailError, match="does not offer STARTTLS"):
            open_mailbox(server.url).keys("inbox")


def test_certificates_are_checked_with_and_without_starttls(server, monkeypatch):
    for url in (server.url, server.plain_url):
        with open_mailbox(url) as mailbox:
            assert mailbox.keys("inbox") == []
        with pytest.raises(MailError, match="not trusted"):
            open_mailbox(url.replace("127.0.0.1", "localhost")).keys("inbox")
    monkeypatch.delenv("SSL_CERT_FILE")
    for url in (server.url, server.plain_url):
        with pytest.raises(MailError, match=r"not trusted.*SSL_CERT_FILE"):
            open_mailbox(url).keys("inbox")


def test_a_missing_or_wrong_password_is_explained(server, monkeypatch):
    monkeypatch.setenv("KAJITORI_IMAP_PASSWORD", "mistaken")
    with pytest.raises(MailError, match=r"refused the login.*: \[AUTH.*Check KAJITORI_IMAP_PASSWORD"):
        open_mailbox(server.url).wait(FOREVER)
    monkeypatch.delenv("KAJITORI_IMAP_PASSWORD")
    with pytest.raises(MailError, match="kajitori mail login"):
        open_mailbox(server.url).keys("inbox")


def test_a_silent_server_times_out(monkeypatch):
    monkeypatch.setattr(servers, "TIMEOUT_SECONDS", 0.1)
    monkeypatch.setenv("KAJITORI_IMAP_PASSWORD", "unused")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        for scheme in ("imap", "imaps"):
            with pytest.raises(MailError, match="did not answer"):
                open_mailbox(f"{scheme}://me@127.0.0.1:{silent.getsockname()[1]}").keys("inbox")


@pytest.mark.parametrize(
    ("location", "advice"),
    [
        ("imaps://me@example.com:s3cret@host", "KAJITORI_IMAP_PASSWORD"),
        ("imaps:/me:s3cret@host", "imaps://you@"),
        ("imaps://host", "names no user"),
        ("pop3://me@host", "imaps://you@"),
        ("no/such/folder", "not a folder"),
        ("", "not a folder"),
    ],
)
def test_a_bad_location_is_explained(location, advice):
    with pytest.raises(UsageError, match=advice) as caught:
        open_mailbox(location)
    assert "s3cret" not in str(caught.value)


def test_a_servers_own_maildir_can_be_read_and_written(monkeypatch, tmp_path):
    with dovecot(special={"Sent": "送信済み"}) as server:
        server.deliver(letter(1))
        server.deliver(letter(2, sender=USER), "送信済み")
        with open_mailbox(str(server.folder / "mail" / USER)) as mailbox, server.client() as other:
            keys = mailbox.keys("inbox")
            other.select_folder("INBOX")
            other.add_flags([1], ["\\Seen"])
            assert mailbox.keys("inbox") == keys and subjects(mailbox, keys) == ["No. 1"]
            assert subjects(mailbox, mailbox.keys("sent")) == ["No. 2"] and mailbox.owner == USER
            mailbox.save("drafts", letter(3))
        [draft] = (server.folder / "mail" / USER / ".Drafts" / "cur").iterdir()
        assert draft.name.endswith(":2,DS") and parse(draft.read_bytes()).subject == "No. 3"


def test_a_folder_of_files_is_sorted_by_the_names_of_its_sub_folders(tmp_path):
    names = ["a.eml", "2026/b.eml", "SENT/2026/c.eml", "Drafts/d.eml", "迷惑メール/e.eml", "._a.eml", "f.txt"]
    for number, name in enumerate(names):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(letter(number))
    with open_mailbox(str(tmp_path)) as mailbox:
        assert (mailbox.keys("inbox"), mailbox.keys("sent")) == (names[:2], names[2:3])
        mailbox.save("drafts", letter(9))
        assert len(list((tmp_path / "Drafts").iterdir())) == 2
        reading = mailbox.read(names[:3])
        next(reading)
        (tmp_path / names[1]).unlink()
        assert [key for key, _ in reading] == names[2:3]


def test_the_example_saves_one_draft():
    example = Path(__file__).parents[4] / "examples" / "read_mail.py"
    done = subprocess.run([sys.executable, "-X", "utf8", example], capture_output=True, encoding="utf-8")
    assert "㈱髙橋商事" in done.stdout and "Drafts: 1" in done.stdout, done.stderr
