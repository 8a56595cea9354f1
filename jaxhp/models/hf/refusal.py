"""Refusing what a config.json asks for and jaxhp lacks."""


class Unimplemented(Exception):
    """Its text is the middle of a sentence about a model."""


def require(key: str, value: object, *implemented: object) -> None:
    if value not in implemented:
        known = " or ".join(repr(option) for option in implemented if option is not None) or "models without it"
        raise Unimplemented(f"{key} is {value!r:.100}, which jaxhp does not implement. It takes {known}.")
