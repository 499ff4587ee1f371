"""This module gives a source's address in three forms: as it is recorded, as it is fetched, and as readers see it."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote, unquote

from kajitori import UsageError
from kajitori.apps.digest.items import Item, Listing, distinct, id_of, one_line
from kajitori.text import expand
from kajitori.web import Credentials, redact_url, seal_url, unseal_url

SEALED = "#sealed="
_VARIABLE = re.compile(r"\$\{([^{}]*)\}")
_DEFAULT = re.compile(r"(?<=:-)[^{}]+(?=\})")
_LOGIN = re.compile(r"(?<=://)[^/?#]*@")
_OF_VARIABLES = re.compile(r"(?<=://)(\$\{\w+\}|[^/?#:@]*:\$\{\w+\})@")
_SECRET_NAME = re.compile("key|token|secret|pass|auth|sig|cred", re.IGNORECASE)
_REDACTED_PAIR = re.compile(r"[^=]*=REDACTED")


def is_url(location: str) -> bool:
    return location.lower().startswith(("http://", "https://"))


def has_variable(text: str) -> bool:
    return "${" in text


def expanded_place(location: str, field: str) -> str:
    """Returns a path or a URL with its variables filled in. Raises `UsageError`."""
    if not has_variable(location):
        return location
    place = os.path.expanduser(expand(location, f"The digest's `{field}`").strip())
    if not ("://" in place or os.path.isabs(place)):
        raise UsageError(f"The variables of the digest's `{field}` must give a URL or an absolute path.")
    return place


def recorded(location: str) -> str:
    """Returns the address for the journal. If it may have a credential, that is hidden and the whole added sealed."""
    if SEALED in location or not (is_url(location) or location.startswith("${")):
        return location
    hidden = _hidden(location)
    return location if hidden == _OF_VARIABLES.sub("", location) else hidden + SEALED + seal_url(location)


def _hidden(location: str) -> str:
    return redact_url(_DEFAULT.sub("REDACTED", location), strict=True)


@dataclass(frozen=True, slots=True)
class Address:
    """An Address says where a source is.

    `location` is never stored or shown. `shown` has no query, no credential and no folder of this machine.
    """

    location: str
    shown: str
    values: tuple[str, ...] = ()
    """The variables' values that are secrets."""
    listed_in: tuple[str, ...] = ()
    """The OPML file that names it, whose credentials it may share."""

    @classmethod
    def literal(cls, location: str) -> Address:
        """Makes an address that is not from the config, and so must not be able to read a variable."""
        return cls(location, _shown(location, is_url(location)))

    @classmethod
    def configured(cls, location: str) -> Address:
        """Makes an address from the config, unsealed and with its variables filled in. Raises `UsageError`."""
        if SEALED in location:
            location = unseal_url(location.rpartition(SEALED)[2])
        if not has_variable(location):
            return cls.literal(location)

        def value(found: re.Match[str]) -> str:
            return expand(found[0], "The digest's `sources`").strip()

        def escaped(login: re.Match[str]) -> str:
            return _VARIABLE.sub(lambda found: quote(value(found), safe=":"), login[0])

        place = expanded_place(_LOGIN.sub(escaped, location, count=1), "sources")
        if "://" in place and not is_url(place):
            raise UsageError("The variables of the digest's `sources` must give an http(s) URL or a file.")
        values = [value(each) for each in _VARIABLE.finditer(location) if _SECRET_NAME.search(each[1])]
        return cls(place, _shown(location, is_url(place)), tuple(v for v in values if "://" not in v))

    def scrub(self, text: str, *visited: str) -> str:
        return self._credentials(visited).scrub(text.replace(self.location, self.shown))

    def scrubbed(self, listing: Listing, *visited: str) -> Listing:
        """Returns the listing without what it repeats of this address's credentials, or of the `visited` URLs'."""
        credentials = self._credentials(visited)
        page, _, query = self.location.partition("#")[0].partition("?")

        def scrub(text: str) -> str:
            return credentials.scrub(text.replace(self.location, self.shown) if query else text)

        def item(each: Item) -> Item:
            url = _without_pairs(credentials.scrub(_without_own_query(each.url, page, query)))
            changes = {"title": scrub(each.title), "excerpt": scrub(each.excerpt), "url": url}
            return each.model_copy(update=changes if url == each.url else {**changes, "id": id_of(url)})

        items = listing.items if listing.kind == "opml" else distinct(map(item, listing.items))
        return listing.model_copy(update={"title": scrub(listing.title), "items": items})

    def _credentials(self, visited: tuple[str, ...]) -> Credentials:
        return Credentials(*filter(is_url, (self.location, *self.listed_in, *visited)), values=self.values)


def may_be_stored(listing: Listing) -> bool:
    """Tells whether a listing may be cached: the feeds that it names keep their credentials until they are fetched."""
    urls = [*listing.feeds, *(each.url for each in listing.items if listing.kind == "opml")]
    return all(redact_url(url, strict=True) == url for url in urls)


def _shown(location: str, is_web: bool) -> str:
    return one_line(re.split("[?#]", _hidden(location))[0] if is_web else Path(location).name, 100)


def _without_own_query(url: str, page: str, query: str) -> str:
    """Removes the query from a link back to the feed itself, since any of its values may be a credential."""
    own = f"{_LOGIN.sub('', page)}?{query}"
    is_own = query and unquote(url.partition("#")[0]) == unquote(own)
    return re.sub(r"\?[^#]*", "", url, count=1) if is_own else url


def _without_pairs(url: str) -> str:
    """Removes a link's redacted parameters: a logged-in reader can open it with no token, but not with a false one."""
    address, mark, fragment = url.partition("#")
    page, _, query = address.partition("?")
    if "REDACTED" not in query:
        return url
    kept = "&".join(pair for pair in query.split("&") if not _REDACTED_PAIR.fullmatch(pair))
    return page + (f"?{kept}" if kept else "") + mark + fragment
