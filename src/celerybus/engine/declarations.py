"""All that an application has declared on its bus."""

from dataclasses import dataclass, field

from celerybus.engine.handler import Registry
from celerybus.engine.services import Services
from celerybus.model.events import Catalog


@dataclass
class Declarations:
    catalog: Catalog = field(default_factory=Catalog)
    handlers: Registry = field(default_factory=Registry)
    services: Services = field(default_factory=Services)
