r"""File names that are not UTF-8, whose bytes Python represents as lone surrogates.

No table or page can store a surrogate, so outputs write each such byte as an escape like ``\xe9``.
"""

import re

SURROGATE_PATTERN = re.compile("[\udc80-\udcff]")


def escape_surrogates(text: str) -> str:
    r"""Return ``text`` with an escape for each byte of a file name that is not UTF-8.

    >>> print(escape_surrogates("caf\udce9/é.png"))
    caf\xe9/é.png
    """
    return SURROGATE_PATTERN.sub(lambda match: rf"\x{ord(match[0]) & 0xFF:02x}", text)
