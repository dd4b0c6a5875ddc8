"""XML from plain values."""

from collections.abc import Mapping
from xml.etree.ElementTree import Element


def element(tag: str, value: object) -> Element:
    """A mapping gives one child for each key that is not None; a list gives `item` children."""
    node = Element(tag)
    if isinstance(value, Mapping):
        node.extend([element(key, child) for key, child in value.items() if child is not None])
    elif isinstance(value, list):
        node.extend([element("item", child) for child in value])
    else:
        node.text = str(value)
    return node
