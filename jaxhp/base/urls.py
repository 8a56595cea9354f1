"""The parts of a URL that must reach no file and no message."""

import re

# `Path` makes one slash of two. A secret key may hold slashes, and a lone word before an `@` may be a token.
_LOGIN = re.compile(r"\b(?:(?:s3|gs|hf|https?):/{1,2}|\w+://)(?P<login>[^/@:\s]*:[^@\s]*|[^/@:\s]+)@")
_QUERY = re.compile(r"\b(?:(?:s3|gs|hf|https?):/|\w+://)[^\s?]*\?(?P<query>[\w-]+=\S*?)(?=['\")]?[.,:]?(?:\s|$))")


def split_login(url: str) -> tuple[str, str | None]:
    """The URL without its `USER:SECRET@`, and that. In `hf://model@revision` there is none."""
    found = _LOGIN.match(url)
    if not found or (url.startswith("hf:") and not re.search(":|^hf_", found["login"])):
        return url, None
    return url[: found.start("login")] + url[found.end() :], found["login"]


def has_query(url: str) -> bool:
    return bool(_QUERY.match(url))


def redacted(text: str) -> str:
    """With stars for the login and the query of each URL in it."""
    text = _LOGIN.sub(lambda found: f"{split_login(found[0])[0]}***@" if split_login(found[0])[1] else found[0], text)
    return _QUERY.sub(lambda found: found[0].removesuffix(found["query"]) + "***", text)
