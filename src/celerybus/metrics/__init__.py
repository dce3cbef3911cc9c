"""Prometheus metrics: `serve` them alone, or register a `BusCollector` in a registry of your own."""

from celerybus.metrics.collector import BusCollector
from celerybus.metrics.server import serve

__all__ = ["BusCollector", "serve"]
