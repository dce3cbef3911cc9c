"""What each deploy changes in the application: its handlers' names, and its models' fields."""

import os
from typing import TYPE_CHECKING, Any, TypedDict

from pydantic import BaseModel, create_model

RELEASE = int(os.environ.get("CHAOS_RELEASE", "0"))
NEW_FIELDS: dict[str, Any] = {f"added_in_{number}": "set" for number in range(1, RELEASE + 1)}

if TYPE_CHECKING:
    Growing = BaseModel
else:
    Growing = create_model("Growing", **dict.fromkeys(NEW_FIELDS, (str | None, None)))


class Names(TypedDict):
    name: str
    aliases: list[str]


def renamed(first_name: str) -> Names:
    *former, name = [first_name, *(f"{first_name}_{number}" for number in range(1, RELEASE + 1))]
    return {"name": name, "aliases": former}
