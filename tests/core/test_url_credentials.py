import pytest

from kajitori import UsageError, workflow
from kajitori.web import Credentials, redact_url, seal_url, unseal_url


@pytest.mark.parametrize(
    ("url", "secret"),
    [
        ("https://ann:fig@x.example/feed", "fig"),
        ("https://ann:fig/leaf@x.example/feed", "leaf"),
        ("https://ghp_plain@x.example/feed", "ghp_plain"),
        ("https://github.com/ann.private.atom?token=hush", "hush"),
        ("https://x.example/f?feed_token=a%2Bb%3D&page=2", "a%2Bb"),
        ("https://x.example/f;jsessionid=hush", "hush"),
        ("https://x.example/token/hush/rss", "hush"),
        ("https://x.example/private/ab12/rss", "ab12"),
        ("https://hooks.example/services/T01/B02/kQzWmRtYbNcXvLpHgFdS", "kQzW"),
        ("https://x.example/rss/0123456789abcdef.xml", "0123456789"),
        ("https://x.example/p/qwhzkvmtplxr/rss", "qwhz"),
        ("https://x.example/f?u=dGhpcyBpcyBpdA==", "dGhp"),
    ],
)
def test_credentials_are_found_by_place_name_and_look(url, secret):
    hidden = redact_url(url)
    assert secret not in hidden + Credentials(url).scrub(f"See {url} now") and redact_url(hidden) == hidden


@pytest.mark.parametrize(
    "url",
    [
        "https://x.example:8443/@ann/rss2.0.xml?format=rss&keyword=python&author=ann",
        "https://x.example/auth/login?next=/home",
        "https://x.example/2026/01/top-10-k8s-tips/internationalization",
        "https://x.example/tag/%E6%A9%9F%E6%A2%B0%E5%AD%A6%E7%BF%92/feed",
        "https://x.example/MachineLearningWeekly/taro1990",
        "https://x.example/f?token=${TOKEN}",
    ],
)
def test_an_ordinary_url_stays(url):
    assert redact_url(url) == url == Credentials(url).scrub(url)


@pytest.mark.both_stores
def test_a_sealed_url_opens_only_with_its_journal_s_key(tmp_path, monkeypatch):
    sealed = seal_url(url := "https://x.example/?key=鍵")
    assert unseal_url(sealed) == url and seal_url(url) == sealed
    monkeypatch.delenv("KAJITORI_DB", raising=False)
    monkeypatch.setenv("KAJITORI_HOME", str(tmp_path / "other"))
    with pytest.raises(UsageError, match="another vault key"):
        unseal_url(sealed)


@pytest.mark.both_stores
async def test_a_workflow_can_seal_a_url():
    @workflow
    async def flow() -> str:
        return seal_url("https://x.example/?key=1")

    assert unseal_url(await flow()) == "https://x.example/?key=1"
