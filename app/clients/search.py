from collections.abc import Mapping, Sequence

from app.clients.provider import Provider


class Search(Provider):
    name = "SEARCH"

    def save(self, index: str, documents: Sequence[Mapping[str, object]]) -> None:
        """Each document replaces the one with its id, so a repeat is harmless."""
        self._call("PUT", f"/indexes/{index}", documents)
