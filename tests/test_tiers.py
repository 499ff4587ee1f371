"""A test lands in the quick tier or outside it by what it uses."""

import pytest

from tests import fleet_servers, helpers


def is_slow(request):
    return request.node.get_closest_marker("slow") is not None


def help_text():
    return helpers.cli("--help")


@pytest.mark.sqlite_only
def test_a_test_within_one_process_is_quick(request):
    assert not is_slow(request)


def test_a_test_whose_helper_starts_python_is_slow(request):
    assert help_text and is_slow(request)


@pytest.mark.quick
@pytest.mark.sqlite_only
def test_a_test_that_starts_python_may_ask_to_be_quick(request):
    assert help_text and not is_slow(request)


@pytest.mark.quick
def test_a_test_that_leads_to_a_server_is_slow_whatever_it_asks(request):
    assert fleet_servers.fresh_database and is_slow(request)


@pytest.mark.both_stores
def test_only_the_postgres_half_of_a_test_on_both_stores_is_slow(request, store_kind):
    assert is_slow(request) == (store_kind == "postgres")


@pytest.mark.sqlite_only
def test_a_quick_test_that_asks_for_a_server_unforeseen_fails(request):
    with pytest.raises(pytest.fail.Exception, match="Mark it `slow`"):
        request.getfixturevalue("postgres")
