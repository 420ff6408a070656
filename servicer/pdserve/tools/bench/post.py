"""Posts results to a URL that the user gave."""

import aiohttp

from pdserve.runtime.text import line

_SECONDS = 30


async def post(url: str, document: bytes) -> str | None:
    """Returns why the post failed, or None. The reason leaves out the URL's path, which may hold a secret."""
    try:
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(_SECONDS)) as session,
            session.post(url, data=document, headers={"Content-Type": "application/json"}, allow_redirects=False) as r,
        ):
            return None if 200 <= r.status < 300 else f"the server answered {r.status}"
    except aiohttp.ClientConnectorError as error:
        return line(str(error))
    except (aiohttp.ClientError, OSError, ValueError) as error:
        return type(error).__name__
