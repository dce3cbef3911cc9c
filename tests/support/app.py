"""The Celery app that workers and beats load in tests: `BUS_SCENARIO` names the function that declares its handlers."""

import json
import os
import pkgutil

from tests.support.scenario import make_bus

bus = make_bus(pkgutil.resolve_name(os.environ["BUS_SCENARIO"]), json.loads(os.environ["BUS_CONF"]))
app = bus.app
