import html
import json
from urllib.parse import quote, quote_plus

import pytest

from kajitori.core.secrets import Secrets, mask
from kajitori.core.text import shorten

KEY = "Zq81mTf04LwYc7Hd29Rk"
PEM = """-----BEGIN PRIVATE KEY-----
MIIEvQIBADANBgkqhkiG9w0BAQEFAASC
BKcwggSjAgEAAoIBAQC7VJTUt9Us8cKj
-----END PRIVATE KEY-----
"""


@pytest.mark.parametrize(
    ("name", "value", "secret"),
    [
        *((name, KEY, KEY) for name in ("STRIPE_KEY", "MAPS_APIKEY", "GH_PAT", "MYSQL_PWD", "PGPASSWORD")),
        *((name, KEY, KEY) for name in ("API_KEY_STAGING", "LINE_TOKEN_2", "client_secret", "OWM_APPID")),
        ("AWS_SECRET_ACCESS_KEY", f"/{KEY}+x/y", f"/{KEY}+x/y"),
        ("DB_PASSWORD", "t4nuki!x", "t4nuki!x"),
        ("DB_PASSWORD", "correct horse battery", "correct horse battery"),
        ("DB_PASSWORD", "ひみつのあいことば", "ひみつのあいことば"),
        ("SHOP_TOKEN", f" {KEY}\n", KEY),
        ("DB_PASSWORD_PROD", "Tanuki2027!", "Tanuki2027!"),
        ("PAYMENTS", f"sk_live_{KEY}", f"sk_live_{KEY}"),
        ("ALERTS", f"https://hooks.slack.com/services/T01/B02/{KEY}", KEY),
        ("BASIC_AUTH", "shop:t4nuki!x", "t4nuki!x"),
        ("OTEL_EXPORTER_OTLP_HEADERS", f"Authorization=Basic {KEY},team=a", KEY),
        ("SHOP_AUTH", f"Bearer {KEY}", KEY),
        ("KAJITORI_TOKENS", f"ann:{KEY},bob:{KEY[::-1]}", KEY[::-1]),
        ("DATABASE_URL", "postgresql://app:p%40ss-w0rd@db/shop", "p@ss-w0rd"),
        ("REDIS_URL", f"redis://:{KEY}@cache:6379", KEY),
        ("SENTRY_DSN", f"https://{KEY}@errors.example/7", KEY),
        ("FEED", f"https://news.example/rss?lang=ja&token={KEY}", KEY),
        ("SLACK_WEBHOOK_URL", f"https://hooks.example/services/T01/B02/{KEY}", KEY),
        ("STORAGE", f"AccountName=shop;AccountKey={KEY}==;EndpointSuffix=core", f"{KEY}=="),
        ("OTEL_EXPORTER_OTLP_HEADERS", f"team=a,Authorization=Bearer%20{KEY}", KEY),
        ("GCP_CREDENTIALS", json.dumps({"project": "shop", "private_key": PEM}), PEM.split()[3]),
        ("SIGNING_KEY", PEM, PEM.split()[4]),
    ],
)
def test_a_secret_is_found_wherever_a_variable_holds_it(name, value, secret):
    masked = Secrets({name: value}).mask(f"got {value.strip()} and then {secret} alone")
    assert secret not in masked and f"[secret:{name}]" in masked and masked.endswith(" alone")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("POSTGRES_PASSWORD", "postgres"),
        ("OPENAI_API_KEY", "not-needed"),
        ("MAX_TOKENS", "10000000"),
        ("TOKENIZERS_PARALLELISM", "false"),
        ("TOKENIZER", "cl100k_base"),
        ("SORT_KEY", "created_at_desc_nulls_last"),
        ("ISSUE_KEY", "SHOP-12345"),
        ("S3_KEY", "exports/20270101abcd/orders.csv"),
        ("STRIPE_PUBLISHABLE_KEY", KEY),
        ("TOKEN_URL", "https://login.example/oauth2/v2/token"),
        ("PASSWORD_FILE", "/run/secrets/db_password"),
        ("GOOGLE_APPLICATION_CREDENTIALS", __file__),
        ("PWD", "/srv/app-2027/current"),
        ("GIT_AUTHOR_NAME", "Hanako Yamada 2nd"),
        ("GIT_COMMIT", "9f86d081884c7d659a2feaa0c55ad015"),
        ("SMTP_AUTH", "info@shop.example"),
        ("NEXT_AUTH", "http://localhost:3000"),
        ("CSV_HEADERS", "orderId,customerName2,shippingAddressLine1"),
        ("USE_AUTH", "true"),
        ("SECRET_NAME", "prod/shop/database1"),
    ],
)
def test_ordinary_values_stay(name, value):
    text = f"It is {value}, or 'x:{value}'."
    assert Secrets({name: value}).mask(text) == text


def test_a_password_that_is_a_word_goes_only_where_it_stands_as_one():
    secrets = Secrets({"DB_PASSWORD": "sunflower", "CACHE_URL": "redis://app:tulip@cache"})
    assert secrets.mask(
        "a sunflower, a tulip, db://a:sunflower@h, DB_PASSWORD=sunflower, app:tulip@cache"
    ) == (
        "a sunflower, a tulip, db://a:[secret:DB_PASSWORD]@h, DB_PASSWORD=[secret:DB_PASSWORD], "
        "app:[secret:CACHE_URL]@cache"
    )


@pytest.mark.parametrize(
    "spell",
    [
        quote,
        quote_plus,
        lambda key: quote(key, safe=""),
        json.dumps,
        html.escape,
        lambda key: json.dumps(key).replace("&", "\\u0026"),
        repr,
        lambda key: key.replace("/", "\\/"),
    ],
)
def test_a_secret_is_found_as_clients_escape_it_and_comes_back_the_same(spell):
    key = 'k3y/"鍵" +&\\=9f86d0'
    secrets, data = Secrets({"SHOP_TOKEN": key}), {"url": [spell(key), key], key: 1}
    payload = json.dumps(data, ensure_ascii=False).encode()
    masked = secrets.masked(payload, restorable=True)
    assert secrets.are_in(payload) and "9f86d0" not in str(masked)
    assert secrets.restored(masked, masked.pop("$secrets")) == data


def test_a_key_that_is_set_or_changed_later_is_known_at_once(monkeypatch):
    assert mask(KEY) == KEY
    monkeypatch.setenv("SHOP_TOKEN", KEY)
    assert mask(KEY) == "[secret:SHOP_TOKEN]"
    monkeypatch.setenv("SHOP_TOKEN", KEY[::-1])
    assert mask(KEY[::-1]) == "[secret:SHOP_TOKEN]"


def test_a_cut_leaves_no_part_of_a_secret(monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", KEY * 20)
    for start in range(0, 130):
        assert KEY[:2] not in shorten(" " * start + "key " + KEY * 20 + " and more" * 50, 30)
