import pytest

from kajitori.network.http import is_this_machine
from kajitori.web import is_loopback


@pytest.mark.parametrize(
    "host", ["localhost", "LocalHost", "127.0.0.1", "127.9.9.9", "::1", "[::1]", "::ffff:127.0.0.1"]
)
def test_the_loopback_interface_is_known_in_each_spelling(host):
    assert is_loopback(host) and is_this_machine(host)


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "app.localhost", "localhost."])
def test_what_only_leads_here_is_not_safe_to_listen_on_or_to_send_a_password_to(host):
    assert is_this_machine(host) and not is_loopback(host)


@pytest.mark.parametrize(
    "host", ["", "localhost.example", "notlocalhost", "127.0.0.1.example", "[127.0.0.1]", "192.0.2.1"]
)
def test_a_look_alike_is_another_machine(host):
    assert not is_this_machine(host)
